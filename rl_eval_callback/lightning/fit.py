"""The evaluations of one `fit`: starting each when it is due, and seeing it through in order."""

import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_eval_callback.checkpoints import normalizer_state, samples_seen, state_key
from rl_eval_callback.envs.training import Training
from rl_eval_callback.errors import EvalError
from rl_eval_callback.evaluation import Evaluation
from rl_eval_callback.evaluator import Evaluator
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.lightning import survey, timing
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.monitors import Moment
from rl_eval_callback.lightning.publisher import Publisher, Record, Taken
from rl_eval_callback.lightning.ranks import ranks_of
from rl_eval_callback.lightning.schedule import BATCHES_BEFORE_STUCK, Cost, Schedule
from rl_eval_callback.normalizers import take_statistics
from rl_eval_callback.policies.pinning import is_uninitialised
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.reporting.terminal import progress_bar
from rl_eval_callback.results import EvalResult
from rl_eval_callback.selectors import select

QUEUE_LENGTH = 2


class Fit:
    def __init__(self, trainer: Any, module: Any, config: Config, earlier: "Fit | None") -> None:
        """`earlier` is this Trainer's previous fit, which this one carries on."""
        self.trainer, self.module, self.config = trainer, module, config
        unit = "steps" if config.every_n_steps else "epochs"
        self.schedule = Schedule(config.every_n_steps or config.every_n_epochs or 1, unit)
        self.schedule.mark = earlier.schedule.mark if earlier else None
        self.record: Record = earlier.record if earlier else Record()
        self._chosen = config
        self._resumed_normalizer: dict[str, Any] | None = None
        self.publisher: Publisher | None = None
        self._stack = ExitStack()
        with kept_generators():
            self._evaluator = self._stack.enter_context(Evaluator(config.env, **vars(config.settings)))
        self._ranks = ranks_of(trainer)
        self._loop = trainer.fit_loop.epoch_loop
        self._queue: deque[tuple[Evaluation, Taken]] = deque()
        self._training: Training | None = None
        self._cost = Cost()
        self._evaluated: tuple[int, list[int]] | None = None
        self._checked_batches: int | None = None
        self._stuck_at: int | None = None
        self._read_counter = self._counter_reader()

    def resume(self, state: Mapping[str, Any]) -> None:
        self.record = Record(state["last"], state["best"])
        same_unit = state["schedule"]["unit"] == self.schedule.unit
        self.schedule.mark = state["schedule"]["mark"] if same_unit else sys.maxsize
        if state["owed"]:  # It was saved while its own weights awaited their score.
            self.schedule.mark = None
        self._resumed_normalizer = state["normalizer"]

    def hold_env_statistics(self) -> None:
        """From here on, use the training env's statistics as they are now."""
        with suppress(EvalError):
            statistics = take_statistics(select("normalizer", self.config.normalizer, self.module))
            self._chosen = self.config if statistics is None else replace(self.config, normalizer=statistics)

    def start(self) -> None:
        self.publisher = Publisher(self.trainer, self.config, self.record, self._stack)
        self._first_batch = self._checked_batches = self._loop.batch_progress.total.processed
        self._stuck_at = self._counter_checked()
        self._warn_if_statistics_were_lost()
        self._epochs = self.trainer.current_epoch
        self._check(self._loop._batches_that_stepped)

    def after_batch(self) -> None:
        self._check(self._loop._batches_that_stepped)
        if self._stuck_at is not None and self._checked_batches == self._first_batch + BATCHES_BEFORE_STUCK:
            self._warn_if_stuck()

    def after_epoch(self) -> None:
        self._epochs = self.trainer.current_epoch + 1
        self._check(self._last_log_step())

    def end(self) -> None:
        assert self.publisher is not None
        self._warn_if_stuck()
        moved, counter = self._ranks.leaders(self._evaluated != self._weights(), self._read_counter())
        if moved:
            position = counter if self.schedule.unit == "steps" else self._epochs
            self._evaluate(counter, position, self._last_log_step())
        while self._queue:
            self._advance()
        self.publisher.monitors.refresh_last()
        self.publisher.finish()

    def close(self, salvage: bool = False) -> None:
        """With `salvage`, first publish what the workers have finished. Other ranks may be gone, so only alone."""
        with self._stack:
            timing.remove_stand_ins(self.module)
            with suppress(Exception):  # The error that brought us here is the one to show.
                while salvage and self.config.background and self._ranks.size == 1 and self._queue and self.publisher:
                    evaluation, taken = self._queue[0]
                    if (result := evaluation.salvage()) is None:
                        break
                    self._queue.popleft()
                    self._publish(evaluation, result, taken)

    def progress(self) -> dict[str, Any]:
        """The part of our checkpoint state that says where the schedule stands."""
        mark = self.schedule.mark
        unchecked = self._checked_batches not in (None, self._loop.batch_progress.total.processed)
        # Another callback saves between this batch's end and our look at it. Its evaluation follows at once.
        if mark is not None and unchecked and self.schedule.unit == "steps" and not self.trainer.interrupted:
            mark = max(mark, self._read_counter())
        owed = bool(self._queue) and self._queue[-1][1].moment.global_step == self.trainer.global_step
        step = self.trainer.global_step if self._checked_batches is None else self._read_counter()
        return {"step": step, "schedule": {"unit": self.schedule.unit, "mark": mark}, "owed": owed, **vars(self.record)}

    def normalizer_state(self) -> dict[str, Any] | None:
        if self.config.normalizer is None:
            return None
        with timing.averaged_weights(self.trainer, self.module):
            return normalizer_state(select("normalizer", self._chosen.normalizer, self.module))

    def _check(self, log_step: int) -> None:
        schedule = self.schedule
        self._checked_batches = self._loop.batch_progress.total.processed
        counter = self._read_counter()
        position = counter if schedule.unit == "steps" else self._epochs
        due = schedule.due(position) and (schedule.mark is not None or self._is_initialised())
        if self._ranks.size > 1:
            due, counter, position = self._ranks.leaders(due, counter, position)  # type: ignore[assignment]
        while self._queue and self._ranks.everywhere(self._queue[0][0].ready()):
            self._advance()
        if due:
            self._evaluate(counter, position, log_step)

    def _evaluate(self, counter: int, position: int, log_step: int) -> None:
        assert self.publisher is not None
        started, background = time.monotonic(), self.config.background
        while len(self._queue) >= QUEUE_LENGTH:
            self._advance()
        self.schedule.mark = position
        with kept_generators():
            self._evaluated = self._weights()
            staged = background and bool(self.publisher.monitors.savers)
            taken = Taken(counter, log_step, Moment(self.trainer, state_key(self.config.prefix), staged))
            with timing.averaged_weights(self.trainer, self.module):
                evaluation = self._evaluator.start(self._subject, self._ranks)
        self._queue.append((evaluation, taken))
        while self._queue and not background:
            self._advance()
        advice = self.publisher.has_succeeded and self._cost.advice(time.monotonic() - started, self.schedule)
        if advice and self.trainer.is_global_zero:
            warnings.warn(advice, stacklevel=1)

    def _advance(self) -> None:
        """One stage of the oldest evaluation."""
        assert self.publisher is not None
        evaluation, taken = self._queue[0]
        plays_live = not self.config.settings.workers
        bar = self.trainer.progress_bar_callback
        with kept_generators():
            try:
                with (
                    timing.averaged_weights(self.trainer, self.module) if plays_live else nullcontext(),
                    progress_bar(self.config.settings.num_episodes, self.config.prefix, bar) as show,
                ):
                    result = self._evaluator.advance(
                        evaluation, self._watcher(show if bar and bar.is_enabled else None)
                    )
            except EvalError as error:
                self._queue.popleft()
                self.publisher.fail(error, taken)
                return
            if result is not None:
                self._queue.popleft()
                self._publish(evaluation, result, taken)

    def _publish(self, evaluation: Evaluation, result: EvalResult, taken: Taken) -> None:
        assert self.publisher is not None
        if not self.publisher.has_succeeded and evaluation.recognised is not None:
            self.publisher.introduce(evaluation.recognised, str(self.schedule))
        self.publisher.publish(result, taken)

    def _watcher(self, show: Callable[[int, int], None] | None) -> Callable[[int, int], None]:
        def watch(finished: int, step: int) -> None:
            if self.trainer.received_sigterm:  # Lightning only notes the signal, and would act after we are done.
                raise SIGTERMException
            if show is not None:
                show(finished * self._ranks.size, step)

        return watch

    def _subject(self) -> Subject:
        subject = survey.subject_of(self._chosen, self.module)
        if self._training is None:
            self._training = survey.surveyed(subject, self.config, self.module, self.trainer.datamodule)
        subject.training = self._training
        return subject

    def _is_initialised(self) -> bool:
        try:
            reach = survey.subject_of(self.config, self.module).reach
        except EvalError:
            return True  # The evaluation reports it, on every rank.
        return not is_uninitialised(reach, blank_buffers=self._checked_batches == self._first_batch)

    def _weights(self) -> tuple[int, list[int]]:
        statistics = None
        with suppress(EvalError):  # The evaluation reports it, on every rank.
            statistics = self.normalizer_state()
        with timing.averaged_weights(self.trainer, self.module):
            return self.trainer.global_step, survey.fingerprint(self.module, statistics)

    def _last_log_step(self) -> int:
        """Lightning logs at a count of its own, which has moved on by the end of an epoch."""
        return max(int(self._loop._batches_that_stepped) - 1, 0)

    def _counter_reader(self) -> Callable[[], int]:
        selector, module, loop = self.config.step_counter, self.module, self._loop
        if selector is None:
            return lambda: loop.global_step
        read = attrgetter(selector) if isinstance(selector, str) else selector
        return lambda: int(value() if callable(value := read(module)) else value)

    def _counter_checked(self) -> int:
        found = select("step_counter", self.config.step_counter, self.module)
        try:
            return self._read_counter()
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise EvalError(f"`step_counter` must give a number of steps, but gives {found!r}.") from error

    def _warn_if_statistics_were_lost(self) -> None:
        stored, now = self._resumed_normalizer, self._resumed_normalizer and self.normalizer_state()
        if stored and now and samples_seen(now) < 0.999 * samples_seen(stored) and self._ranks.rank == 0:
            warnings.warn(
                "The training env's observation statistics were not restored with the checkpoint, so the policy now "
                "sees other inputs than it learned on. Call `restore_normalizer(checkpoint, self.envs)` in the "
                "module's `on_load_checkpoint`.",
                stacklevel=1,
            )

    def _warn_if_stuck(self) -> None:
        stuck_at, self._stuck_at = self._stuck_at, None
        batches = (self._checked_batches or 0) - self._first_batch
        if self.schedule.unit == "steps" and batches > 1 and self._read_counter() == stuck_at and self._ranks.rank == 0:
            name = "trainer.global_step" if self.config.step_counter is None else "`step_counter`"
            warnings.warn(
                f"{name} has stayed at {stuck_at} for {batches} batches, so no periodic evaluation runs. Name a "
                "counter that training advances in `step_counter`, or use `every_n_epochs`.",
                stacklevel=1,
            )
