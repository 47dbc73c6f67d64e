"""The evaluations that have been started, which are finished in order. Without `background` there is at most one."""

import time
from collections import deque
from contextlib import suppress
from functools import partial

from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_eval_callback.checkpoints import state_key
from rl_eval_callback.dispatch.dispatcher import Dispatcher
from rl_eval_callback.dispatch.pending_score import PendingScore
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import private, timing
from rl_eval_callback.lightning.monitors import PastTrainer
from rl_eval_callback.lightning.publisher import Publisher, TakenAt
from rl_eval_callback.lightning.ranks import OneRank
from rl_eval_callback.lightning.stored_state import StoredState
from rl_eval_callback.lightning.view import ModuleView
from rl_eval_callback.reporting.terminal import progress_bar
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.checkpoint_sample import Opening
from rl_eval_callback.rollout.jobs import Job
from rl_eval_callback.support.generators import kept_generators

MOST_PENDING = 2
GRACE_S = 20
"""How long pending evaluations may take after SIGTERM. SLURM and Kubernetes kill after 30 s by default."""


class Backlog:
    def __init__(
        self,
        view: ModuleView,
        dispatcher: Dispatcher,
        ranks: OneRank,
        publisher: Publisher,
        stored: StoredState | None = None,
    ) -> None:
        """Outside a fit, `stored` is None."""
        self._stored = stored
        self._view, self._trainer, self._config = view, view.trainer, view.config
        self._dispatcher, self._ranks = dispatcher, ranks
        self._queue: deque[tuple[PendingScore, TakenAt]] = deque()
        self._is_first = True
        self.publisher = publisher

    def add(
        self, counter: int, log_step: int, clips: bool | None, only_checks: bool = False, opening: Opening | None = None
    ) -> None:
        """Start an evaluation of the current weights and, unless it is for the background, finish it.

        Call `make_room` first. From inside the validation loop, call `settle` once that loop has ended.
        """
        trainer, view = self._trainer, self._view
        job = Job(
            checks_refuse=self._is_first,
            clips=clips,
            only_checks=only_checks,
            is_stored=self._stored is not None,
            opening=opening,
        )
        self._is_first &= only_checks
        own_axis = private.own_step_axis(trainer)
        past = PastTrainer(trainer, state_key(self._config.prefix))
        taken = TakenAt(counter, log_step if own_axis is None else own_axis, clips or None, past)
        with kept_generators():
            is_ranked = self.publisher.has_savers and not only_checks
            if self._stored is not None and not only_checks:
                taken.scored = self._stored.begin_evaluation(is_ranked)
                past.dump = partial(self._stored.dump_checkpoint, taken.scored)
            if is_ranked and (view.in_validation or timing.awaits_first_average(trainer)):
                past.hold_weights(view.scored_state_dict())
            self._queue.append((self._dispatcher.start(view.agent, self._ranks, job), taken))
            if is_ranked and self._config.background and not view.in_validation:
                past.stage()
        if not self._config.background:
            self.drain()

    def settle(self) -> None:
        """Let checkpoints be saved after a validation loop, now that training has its own weights back."""
        with kept_generators():
            if self._queue and self.publisher.has_savers:
                self._queue[-1][1].trainer.stage()
            self.publisher.conclude()

    def make_room(self) -> None:
        self.drain(leaving=MOST_PENDING - 1)

    def drain(self, leaving: int = 0) -> None:
        while len(self._queue) > leaving:
            self._advance()

    def poll(self) -> None:
        """Finish the evaluations that are ready on all ranks, without waiting for others."""
        while self._queue and self._ranks.everywhere(self._queue[0][0].ready()):
            self._advance()

    def awaits_current_weights(self) -> bool:
        return any(
            taken.trainer.global_step == self._trainer.global_step and not evaluation.only_checks
            for evaluation, taken in self._queue
        )

    def earlier_pending_steps(self) -> list[int]:
        earlier = (each for each in self._queue if each[1].trainer.global_step < self._trainer.global_step)
        return [taken.counter for evaluation, taken in earlier if not evaluation.only_checks]

    def salvage(self, is_preempted: bool) -> None:
        """After an error, publish what the workers have finished. Other ranks can take part only after SIGTERM."""
        deadline = time.monotonic() + GRACE_S * is_preempted
        position = [(taken.counter, evaluation.has_scores) for evaluation, taken in self._queue]
        with suppress(SIGTERMException):  # Another rank has not come.
            is_awaited = is_preempted and self._config.background
            if self._ranks.size == 1 or (is_awaited and self._ranks.regroup(position, GRACE_S)):
                self._publish_pending(deadline, is_preempted)
        self.publisher.reports.finish()

    def _publish_pending(self, deadline: float, is_preempted: bool) -> None:
        everywhere = self._ranks.everywhere
        while self._queue and self._queue[0][0].plays_meanwhile:
            evaluation, taken = self._queue[0]
            while not (is_ready := everywhere(evaluation.ready())):
                if evaluation.has_scores or not everywhere(time.monotonic() < deadline):
                    break
                time.sleep(0.02)
            if (result := evaluation.salvage(is_ready)) is None:
                break
            self._queue.popleft()
            self._publish(result, evaluation, taken)
            # After SIGTERM the state is sound, and `last.ckpt` must know of the new ranking.
            self.publisher.conclude(refresh_last=is_preempted)

    def _publish(self, result: EvalResult, evaluation: PendingScore, taken: TakenAt) -> None:
        if self._stored is not None:
            self._stored.end_evaluation(taken.scored, evaluation.for_checkpoint)
        if not evaluation.only_checks:
            self.publisher.publish(result, taken)

    def _advance(self) -> None:
        """Take the oldest evaluation through its next stage, and publish it if that was the last."""
        trainer, settings, (evaluation, taken) = self._trainer, self._config.settings, self._queue[0]
        bar = trainer.progress_bar_callback

        def on_progress(finished: int, step: int) -> None:
            if trainer.received_sigterm:  # Lightning only notes the signal, and would act after we are done.
                raise SIGTERMException
            if bar is not None and getattr(bar, "is_enabled", True) and trainer.is_global_zero:
                show(min(finished * self._ranks.size, settings.total_episodes), step)

        with kept_generators():
            try:
                with progress_bar(settings.total_episodes, self._config.prefix, bar) as show:
                    result = self._dispatcher.advance(evaluation, on_progress)
            except EvalError as error:
                self._queue.popleft()
                self.publisher.fail(error, taken)
                return
            if result is not None:
                self._queue.popleft()
                self.publisher.introduce(evaluation.setup)
                self._publish(result, evaluation, taken)
                if not (self._view.in_validation and self.publisher.has_savers):
                    self.publisher.conclude()
