"""Quicker ways to call a policy. Each is used only where it changes no bit, so no score depends on this package."""

import copy
import time
from dataclasses import dataclass, field

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.policies.windows import Act
from rl_eval_callback.rollout.speed.batching import Batcher
from rl_eval_callback.rollout.speed.comparing import architecture_of, has_blank_weights
from rl_eval_callback.rollout.speed.threads import ComparedShapes, Threaded
from rl_eval_callback.rollout.speed.timings import Timings

WORTH_BATCHING_S, _CALLS_BEFORE_BATCHING = 2e-4, 3
WORTH_THREADS_S, _CALLS_BEFORE_THREADS = 1e-3, 16


@dataclass
class Measurements:
    """What has been timed and compared, kept from one evaluation to the next."""

    timings: Timings | None = None
    shapes: ComparedShapes = field(default_factory=ComparedShapes)
    is_costly_with_memory: bool = False
    """Whether a policy with memory is slow enough to try threads. The first evaluation only measures that."""


class QuickestCall:
    """Chooses how to call the policy. `act` starts as the plan's own, and changes as calls show their cost."""

    def __init__(self, trials: Trials, measurements: Measurements, threads: int) -> None:
        self._trials, self._plan, self._measurements, self._threads = trials, trials.plan, measurements, threads
        self._seconds: list[float] = []
        self._timings: Timings | None = None
        self.act: Act = self._plan.act

    @property
    def ignores_the_row(self) -> bool:
        """Whether rows have kept their bits in other places of a batch."""
        return self._timings is not None and self._timings.has_moved_rows

    def try_batching(self, drops_rows: bool) -> None:
        self._drops_rows, self.act = drops_rows, self._time_for_batching
        known = self._measurements.timings
        if known is None or known.architecture != self._architecture():
            return
        if known.seconds[known.whole] < WORTH_BATCHING_S:  # Its first calls were slow only by chance.
            self.give_up()
        else:
            self._batch()

    def try_threads(self) -> None:
        """Try threads for a policy with memory. That may raise `StartOver` later, so the envs must be rebuildable."""
        if self._threads == 1:
            return
        if not self._measurements.is_costly_with_memory:
            self.act = self._time_for_threads
        elif (threaded := Threaded(self._trials, self._measurements.shapes, self._threads)).is_usable:
            self.act = threaded.act

    def give_up(self) -> None:
        self.act = self._plan.act

    def _time_for_batching(self, step: Step) -> Actions:
        actions = self._act_and_time(step)
        if self._seconds[-1] < WORTH_BATCHING_S:
            self.give_up()
        elif len(self._seconds) == _CALLS_BEFORE_BATCHING:
            self._batch()
        return actions

    def _batch(self) -> None:
        timings, architecture = self._measurements.timings, self._architecture()
        if timings is None or timings.architecture != architecture:
            timings = Timings(architecture, self._plan.reader.rows, min(self._seconds), self._threads, self._drops_rows)
        # What is compared on blank weights holds for this evaluation only.
        if has_blank_weights(self._trials):
            timings = copy.deepcopy(timings)
        else:
            self._measurements.timings = timings
        self._timings, self.act = timings, Batcher(self._trials, timings, self._drops_rows).act

    def _architecture(self) -> object:
        return architecture_of(self._trials), self._drops_rows, self._threads

    def _time_for_threads(self, step: Step) -> Actions:
        actions = self._act_and_time(step)
        if len(self._seconds) == _CALLS_BEFORE_THREADS:
            self._measurements.is_costly_with_memory = sum(self._seconds) > _CALLS_BEFORE_THREADS * WORTH_THREADS_S
            self.give_up()
        return actions

    def _act_and_time(self, step: Step) -> Actions:
        started = time.perf_counter()
        actions = self._plan.act(step)
        self._seconds.append(time.perf_counter() - started)
        return actions
