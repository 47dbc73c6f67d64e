"""One `fit`: start each evaluation when it is due, and know where the schedule stands."""

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import private, timing
from rl_eval_callback.lightning.backlog import Backlog
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.lightning.publisher import Publisher, Scoreboard, prepare_loggers
from rl_eval_callback.lightning.ranks import ranks_of
from rl_eval_callback.lightning.rescue import Rescue
from rl_eval_callback.lightning.resuming import Resuming
from rl_eval_callback.lightning.schedule import BATCHES_BEFORE_STUCK, Schedule, TimeShare
from rl_eval_callback.lightning.shared_listener import SharedListener
from rl_eval_callback.lightning.stored_state import StoredState
from rl_eval_callback.lightning.view import ModuleView, WeightsContext
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.support.foreign import is_lightnings, patched
from rl_eval_callback.support.generators import kept_generators


class Session:
    def __init__(self, trainer: Trainer, module: Module, config: Config, earlier: "Session | None") -> None:
        """`earlier` is this Trainer's previous fit, which this one carries on."""
        self.trainer, self.module, self.config = trainer, module, config
        self.view = ModuleView(trainer, module, config)
        self.stored = StoredState(self.view, self._warn)
        self.resuming = Resuming(self.view, self.stored, self._warn)
        self.scoreboard: Scoreboard = earlier.scoreboard if earlier else Scoreboard()
        self.schedule: Schedule = Schedule.of(config, earlier.schedule.mark if earlier else None)
        self.backlog: Backlog | None = None
        self._stack = ExitStack()
        with kept_generators():
            self._dispatcher = Dispatcher(config.env, config.settings)
        self._stack.callback(self._dispatcher.close)
        prepare_loggers(trainer, config, self._stack)
        self._ranks = ranks_of(trainer)
        self._counters = private.Counters(trainer)
        self._listener = SharedListener(self.view, self._ranks, self._dispatcher.tell)
        self._listener.clips = earlier._listener.clips if earlier else None
        self._stack.callback(self._listener.end)
        self._cost = TimeShare()
        self._next_meeting = 0.0
        """The number of batches at which the ranks next have to hear from rank 0."""
        self._resumed: Mapping[str, Any] | None = None
        self._is_checked = self._has_played = False
        self._rescue: Rescue | None = None
        """The rescue from an error that has to wait for the end of the validation loop."""
        self.known: WeightsContext | None = None
        """What goes with the weights at the end."""

    def resume(self, state: Mapping[str, Any]) -> None:
        self.scoreboard = Scoreboard.resumed(state)
        same_unit = state["schedule"]["unit"] == self.schedule.unit
        self.schedule.mark = state["schedule"]["mark"] if same_unit else sys.maxsize
        if state["owed"]:  # It was saved while its own weights awaited their score.
            self.schedule.mark = None
        self._resumed = state
        self.resuming.give_back()
        self._listener.clips = state["clips"]

    def start(self) -> None:
        if self.config.during_validation and not self.trainer.enable_validation:
            raise EvalError(
                "`during_validation=True` needs a validation loop, and this fit has none. Give the module a "
                "`validation_step` and a validation loader (`[0]` will do), or use `every_n_steps`."
            )
        self.resuming.finish()
        self.stored.note_start_of_training(self.resuming.entries)
        self._first_batch = self._checked_batches = self._counters.batches()
        self._epochs = self.trainer.current_epoch
        self._stuck_at: int | None = self.view.checked_counter()
        publisher = Publisher(self.trainer, self.config, self.scoreboard, self._stack)
        self.backlog = Backlog(self.view, self._dispatcher, self._ranks, publisher, self.stored)
        if self._resumed and (lost := self._resumed["pending"]):
            self._warn(
                f"The checkpoint was saved while the evaluations of the steps {lost} were pending. Unless the earlier "
                "run still logged them, they are lost, since it does not hold their weights."
            )
        self._evaluate_if_due(self._counters.logger_step())

    def guarded(self, action: Callable[[], None], has_trainings_weights: bool = True, may_wait: bool = False) -> None:
        """Run one of the methods below. If it ends the fit, what has been trained is saved first.

        With `may_wait`, the next call saves and raises instead, when training has its own weights back.
        """
        rescue, self._rescue = self._rescue, None
        if rescue is None:
            try:
                return action()
            except Exception as error:
                if not self._has_work_to_lose(error):
                    raise
                rescue = Rescue(error, self.trainer, self._ranks, self.config.prefix)
        if may_wait and rescue.has_all_ranks:
            self._rescue = rescue
            return None
        assert self.backlog is not None
        with suppress(Exception):  # Scores that have arrived rank first, so that the checkpoint knows of them.
            self.backlog.salvage(is_preempted=False)
        rescue.save(has_trainings_weights)
        raise rescue.error

    def after_batch(self) -> None:
        self._evaluate_if_due(self._counters.logger_step())
        if self._checked_batches == self._first_batch + BATCHES_BEFORE_STUCK:
            self._warn_if_stuck()

    def after_epoch(self) -> None:
        self._epochs = self.trainer.current_epoch + 1
        self._evaluate_if_due(self._last_log_step())
        if timing.awaits_first_average(self.trainer) and self.trainer.fit_loop.done:
            self._evaluate_if_moved()  # At the end, `WeightAveraging` will put the untrained weights back.

    def plays_in_this_validation(self) -> bool:
        return self.config.during_validation and self.backlog is not None and not self.trainer.sanity_checking

    def in_validation(self) -> None:
        assert self.backlog is not None
        (counter,) = self._ranks.leaders(self.view.counter())
        self._has_played = self._has_begun(counter)
        if self._has_played:
            self.backlog.make_room()
            with patched(self.view, "in_validation", True):
                self._evaluate(counter, self._counters.logger_step())

    def after_validation(self) -> None:
        if self.backlog is not None and self._has_played:
            self.backlog.settle()

    def end(self) -> None:
        assert self.backlog is not None
        self._warn_if_stuck()
        if self.backlog.publisher.setup is None:  # The listener needs to know the evaluation env.
            self.backlog.drain()
        batches = self._checked_batches - self._first_batch
        self._listener.share(self._listener.listen(batches, self.backlog.publisher, is_last=True))
        self._listener.end()
        if not timing.awaits_first_average(self.trainer):
            self._evaluate_if_moved()
        self.backlog.drain()
        (counter,) = self._ranks.leaders(self.view.counter())
        if self._listener.needs_clipped_score(self.backlog.publisher):
            self._evaluate(counter, self._last_log_step())
            self.backlog.drain()
        self.backlog.publisher.finish()
        if not self._has_begun(counter):
            self._warn(f"Training ended before `start_after={self.config.start_after}`, so nothing was evaluated.")
        elif self.config.start_after and self.schedule.mark is None and self.config.during_validation:
            self._warn(f"No validation ran from `start_after={self.config.start_after}` on, so nothing was evaluated.")
        statistics = self.view.config.normalizer
        statistics = statistics if isinstance(statistics, EnvStatistics) else None
        weights = self.view.weights_fingerprint()
        self.known = WeightsContext(
            weights, counter, self._listener.clips_for_evaluation(), statistics, self.scoreboard.fit
        )
        self.stored.note_end_of_training()

    def close(self, error: BaseException | None = None) -> None:
        with self._stack:
            timing.remove_stand_ins(self.module)
            if error is not None and self.backlog is not None:
                with suppress(Exception):  # The error that brought us here is the one to show.
                    self.backlog.salvage(is_preempted=is_lightnings(error, "SIGTERMException"))

    def progress(self) -> dict[str, Any]:
        """The part of our checkpoint state that says where the schedule stands."""
        mark, step, owed, pending = self.schedule.mark, self.trainer.global_step, False, []
        if self.backlog is not None:
            step, owed = self.view.counter(), self.backlog.awaits_current_weights()
            pending = self.backlog.earlier_pending_steps()
            # Another callback saves between this batch's end and our look at it. Its evaluation follows at once.
            imminent = self._checked_batches != self._counters.batches() and not self.trainer.interrupted
            if imminent and mark is not None and self.schedule.unit == "steps":
                owed |= self.config.background and step // self.schedule.interval > mark // self.schedule.interval
                mark = max(mark, step)
        schedule = {"unit": self.schedule.unit, "mark": mark}
        return {
            "step": step,
            "schedule": schedule,
            "owed": owed,
            "pending": pending,
            "clips": self._listener.clips,
            **self.scoreboard.state(),
        }

    def _has_work_to_lose(self, error: Exception) -> bool:
        if self.backlog is None or error is self.backlog.publisher.raised_by_a_hook or self.trainer.fast_dev_run:
            return False
        return self._counters.batches() > self._first_batch

    def _evaluate_if_due(self, log_step: int) -> None:
        """Listen, collect finished evaluations, and start one if it is due. This runs after each batch and epoch."""
        assert self.backlog is not None
        self._checked_batches = self._counters.batches()
        if self.view.resumed_statistics is not None:
            self.view.restore_statistics(has_started=True)
        counter = self.view.counter()
        is_scheduled = not self.config.during_validation and self._has_begun(counter)
        if is_scheduled:
            self.schedule.note_position(position := self._position(counter))
            due = self.schedule.due(position)
        else:  # Before the first evaluation that is played, a few steps check the set-up.
            due = not self._is_checked
        batches = self._checked_batches - self._first_batch
        # The Trainer's own counts are the same on all ranks, so each can tell by itself that there is nothing to do.
        if due or batches >= self._next_meeting or self.config.step_counter is not None:
            due, counter, is_scheduled = self._meet(due, counter, is_scheduled, batches)
        self.backlog.poll()
        if due or (self._listener.clips and self._listener.needs_clipped_score(self.backlog.publisher)):
            self._evaluate(counter, log_step, only_checks=not is_scheduled)

    def _meet(self, due: bool, counter: int, is_scheduled: bool, batches: int) -> tuple[bool, int, bool]:
        """Let rank 0 listen, and tell the other ranks what it found, whether to evaluate, and when to meet again."""
        assert self.backlog is not None
        if due and (self.schedule.mark is None or not is_scheduled):
            due = self.view.is_initialised(before_first_batch=not batches)
        news = self._listener.listen(batches, self.backlog.publisher) if batches >= self._listener.due else None
        told = self._ranks.broadcast((due, counter, is_scheduled, news is not None, self._listener.earliest_news))
        due, counter, is_scheduled, has_news, self._next_meeting = told
        if has_news:
            self._listener.share(news)
        return due, counter, is_scheduled

    def _has_begun(self, counter: int) -> bool:
        return self._position(counter) >= self.config.start_after

    def _evaluate_if_moved(self) -> None:
        """Evaluate once more at the end, unless the latest evaluation already had these weights and this data."""
        moved, counter = self._ranks.leaders(self.stored.has_moved(), self.view.counter())
        if moved and self._has_begun(counter) and not self.config.during_validation:
            self._evaluate(counter, self._last_log_step())

    def _evaluate(self, counter: int, log_step: int, only_checks: bool = False) -> None:
        assert self.backlog is not None
        started, self._is_checked = time.monotonic(), True
        self.backlog.make_room()
        if not only_checks:
            self.schedule.mark = self._position(counter)
        with self._listener.evaluating(self.backlog.publisher, only_checks):
            self.backlog.add(counter, log_step, self._listener.clips_for_evaluation(), only_checks)
        self._next_meeting = 0
        if self.backlog.publisher.result and (advice := self._cost.add(time.monotonic() - started, self.schedule)):
            self._warn(advice)

    def _position(self, counter: int) -> int:
        return int(self._epochs) if self.schedule.unit == "epochs" else counter

    def _last_log_step(self) -> int:
        """The step at which Lightning logged the last batch. Its count has moved on by the end of an epoch."""
        return max(self._counters.logger_step() - 1, 0)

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
