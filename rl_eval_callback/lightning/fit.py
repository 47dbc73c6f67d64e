"""One `fit`: start each evaluation when it is due, and know where the schedule stands."""

import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from rl_eval_callback.checkpoints import samples_seen
from rl_eval_callback.evaluator import Evaluator
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.lightning import timing
from rl_eval_callback.lightning.backlog import Backlog
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.publisher import Publisher, Record
from rl_eval_callback.lightning.ranks import ranks_of
from rl_eval_callback.lightning.schedule import BATCHES_BEFORE_STUCK, Cost, Schedule
from rl_eval_callback.lightning.view import ModuleView


class Fit:
    def __init__(self, trainer: Any, module: Any, config: Config, earlier: "Fit | None") -> None:
        """`earlier` is this Trainer's previous fit, which this one carries on."""
        self.trainer, self.module, self.config = trainer, module, config
        self.view = ModuleView(trainer, module, config)
        self.record: Record = earlier.record if earlier else Record()
        self.schedule: Schedule = Schedule.of(config, earlier.schedule.mark if earlier else None)
        self.backlog: Backlog | None = None
        self._stack = ExitStack()
        with kept_generators():
            self._evaluator = self._stack.enter_context(Evaluator(config.env, **vars(config.settings)))
        self._ranks = ranks_of(trainer)
        self._loop = trainer.fit_loop.epoch_loop
        self._cost = Cost()
        self._evaluated: list[int] | None = None
        self._resumed_samples = 0.0

    def resume(self, state: Mapping[str, Any]) -> None:
        self.record = Record(state["last"], state["best"])
        same_unit = state["schedule"]["unit"] == self.schedule.unit
        self.schedule.mark = state["schedule"]["mark"] if same_unit else sys.maxsize
        if state["owed"]:  # It was saved while its own weights awaited their score.
            self.schedule.mark = None
        self._resumed_samples = samples_seen(state["normalizer"] or {})

    def start(self) -> None:
        self._first_batch = self._checked_batches = self._batches()
        self._epochs = self.trainer.current_epoch
        self._stuck_at: int | None = self.view.checked_counter()
        publisher = Publisher(self.trainer, self.config, self.record, self._stack)
        self.backlog = Backlog(self.trainer, self.config, self._evaluator, self._ranks, publisher)
        if self._resumed_samples and samples_seen(self.view.normalizer_state() or {}) < 0.999 * self._resumed_samples:
            self._warn(
                "The training env's observation statistics were not restored with the checkpoint, so the policy now "
                "sees other inputs than it learned on. Call `restore_normalizer(checkpoint, self.envs)` in the "
                "module's `on_load_checkpoint`."
            )
        self._check(self._loop._batches_that_stepped)

    def after_batch(self) -> None:
        self._check(self._loop._batches_that_stepped)
        if self._checked_batches == self._first_batch + BATCHES_BEFORE_STUCK:
            self._warn_if_stuck()

    def after_epoch(self) -> None:
        self._epochs = self.trainer.current_epoch + 1
        self._check(self._last_log_step())

    def end(self) -> None:
        assert self.backlog is not None
        self._warn_if_stuck()
        moved, counter = self._ranks.leaders(self._evaluated != self.view.fingerprint(), self.view.counter())
        if moved:
            self._evaluate(counter, self._last_log_step())
        self.backlog.drain()
        self.backlog.publisher.finish()

    def close(self, salvage: bool = False) -> None:
        with self._stack:
            timing.remove_stand_ins(self.module)
            if salvage and self.backlog is not None:
                with suppress(Exception):  # The error that brought us here is the one to show.
                    self.backlog.salvage()

    def progress(self) -> dict[str, Any]:
        """The part of our checkpoint state that says where the schedule stands."""
        mark, step, owed = self.schedule.mark, self.trainer.global_step, False
        if self.backlog is not None:
            step, owed = self.view.counter(), self.backlog.awaits_current_weights()
            # Another callback saves between this batch's end and our look at it. Its evaluation follows at once.
            imminent = self._checked_batches != self._batches() and not self.trainer.interrupted
            if imminent and mark is not None and self.schedule.unit == "steps":
                mark = max(mark, step)
        return {"step": step, "schedule": {"unit": self.schedule.unit, "mark": mark}, "owed": owed, **vars(self.record)}

    def _check(self, log_step: int) -> None:
        assert self.backlog is not None
        self._checked_batches = self._batches()
        counter = self.view.counter()
        due: int = self.schedule.due(self._position(counter))
        if due and self.schedule.mark is None:
            due = self.view.is_initialised(before_first_batch=self._checked_batches == self._first_batch)
        due, counter = self._ranks.leaders(due, counter)
        self.backlog.poll()
        if due:
            self._evaluate(counter, log_step)

    def _evaluate(self, counter: int, log_step: int) -> None:
        assert self.backlog is not None
        started = time.monotonic()
        self.backlog.make_room()
        self.schedule.mark, self._evaluated = self._position(counter), self.view.fingerprint()
        self.backlog.add(self.view.subject, counter, log_step)
        if self.backlog.publisher.result and (advice := self._cost.advice(time.monotonic() - started, self.schedule)):
            self._warn(advice)

    def _position(self, counter: int) -> int:
        return counter if self.schedule.unit == "steps" else int(self._epochs)

    def _batches(self) -> int:
        return int(self._loop.batch_progress.total.processed)

    def _last_log_step(self) -> int:
        """Lightning logs at a count of its own, which has moved on by the end of an epoch."""
        return max(int(self._loop._batches_that_stepped) - 1, 0)

    def _warn_if_stuck(self) -> None:
        stuck_at, self._stuck_at = self._stuck_at, None
        batches = self._checked_batches - self._first_batch
        if self.schedule.unit == "steps" and batches > 1 and self.view.counter() == stuck_at:
            name = "trainer.global_step" if self.config.step_counter is None else "`step_counter`"
            self._warn(
                f"{name} has stayed at {stuck_at} for {batches} batches, so no periodic evaluation runs. Name a "
                "counter that training advances in `step_counter`, or use `every_n_epochs`."
            )

    def _warn(self, message: str) -> None:
        if self._ranks.rank == 0:
            warnings.warn(message, stacklevel=1)
