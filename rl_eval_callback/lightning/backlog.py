"""The evaluations that have been started, seen through in order. Without `background` there is at most one."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_eval_callback.checkpoints import state_key
from rl_eval_callback.errors import EvalError
from rl_eval_callback.evaluation import Evaluation, Evaluations
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.lightning import timing
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.monitors import PastTrainer
from rl_eval_callback.lightning.private import Trainer
from rl_eval_callback.lightning.publisher import Publisher, Taken
from rl_eval_callback.lightning.ranks import OneRank
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.reporting.terminal import progress_bar

LONGEST = 2


class Backlog:
    def __init__(
        self, trainer: Trainer, config: Config, evaluations: Evaluations, ranks: OneRank, publisher: Publisher
    ) -> None:
        self._trainer, self._config, self._evaluations, self._ranks = trainer, config, evaluations, ranks
        self._queue: deque[tuple[Evaluation, Taken]] = deque()
        self.publisher = publisher

    def add(self, subject: Callable[[], Subject], counter: int, log_step: int, clips: bool | None) -> None:
        """Call `make_room` first."""
        trainer, background = self._trainer, self._config.background
        is_first = self.publisher.result is None and not self._queue
        with kept_generators():
            staged = background and bool(self.publisher.monitors.savers)
            taken = Taken(
                counter, log_step, clips or None, PastTrainer(trainer, state_key(self._config.prefix), staged)
            )
            with timing.averaged_weights(trainer, trainer.lightning_module):
                self._queue.append((self._evaluations.start(subject, self._ranks, is_first, clips), taken))
        if not background:
            self.drain()

    def make_room(self) -> None:
        self.drain(leaving=LONGEST - 1)

    def drain(self, leaving: int = 0) -> None:
        while len(self._queue) > leaving:
            self._advance()

    def poll(self) -> None:
        while self._queue and self._ranks.everywhere(self._queue[0][0].ready()):
            self._advance()

    def awaits_current_weights(self) -> bool:
        return bool(self._queue) and self._queue[-1][1].trainer.global_step == self._trainer.global_step

    def salvage(self) -> None:
        """After an error, publish what the workers have finished. Other ranks may be gone, so only when alone."""
        while self._queue and self._config.settings.workers and self._ranks.size == 1:
            evaluation, taken = self._queue[0]
            if (result := evaluation.salvage()) is None:
                break
            self._queue.popleft()
            self.publisher.publish(result, evaluation.recognised, taken)
        self.publisher.reports.finish()

    def _advance(self) -> None:
        """One stage of the oldest evaluation."""
        trainer, settings, (evaluation, taken) = self._trainer, self._config.settings, self._queue[0]
        bar = trainer.progress_bar_callback

        def on_progress(finished: int, step: int) -> None:
            if trainer.received_sigterm:  # Lightning only notes the signal, and would act after we are done.
                raise SIGTERMException
            if bar is not None and getattr(bar, "is_enabled", True) and trainer.is_global_zero:
                show(min(finished * self._ranks.size, settings.num_episodes), step)

        live = nullcontext() if settings.workers else timing.averaged_weights(trainer, trainer.lightning_module)
        with kept_generators():
            try:
                with live, progress_bar(settings.num_episodes, self._config.prefix, bar) as show:
                    result = self._evaluations.advance(evaluation, on_progress)
            except EvalError as error:
                self._queue.popleft()
                self.publisher.fail(error, taken)
                return
            if result is not None:
                self._queue.popleft()
                self.publisher.publish(result, evaluation.recognised, taken)
                self.publisher.monitors.refresh_last()
