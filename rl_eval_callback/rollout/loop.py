"""The one loop: reset, act, step, observe."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.rollout.lineup import Lineup
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.rollout.planned_actor import PlannedActor
from rl_eval_callback.rollout.random_actions import RandomActions
from rl_eval_callback.rollout.success import end_successes, success_keys
from rl_eval_callback.settings import Settings


def play(
    envs: EnvBatch, actor: PlannedActor, observers: Sequence[Observer], episodes: range, settings: Settings
) -> Iterator[None]:
    """Play these episodes. It yields whenever workers are stepping the envs."""
    while episodes:
        played = yield from play_round(envs, actor, observers, episodes, settings)
        episodes = episodes[played:]


def play_round(
    envs: EnvBatch, actor: PlannedActor, observers: Sequence[Observer], episodes: range, settings: Settings
) -> Generator[None, None, int]:
    """Play one round of the episodes, or all of them if rows can go on to their next. Gives how many were played."""
    act = RandomActions(actor.acting(), envs, settings.epsilon) if settings.epsilon else actor.acting()
    step = Step(None, None, np.zeros(envs.rows), np.zeros(envs.rows, np.int64), None, [envs.task] * envs.rows)
    step.seed, limits, played = np.zeros(envs.rows, np.int64), TimeLimits(envs), 0
    before_act, observe = (_hooks(observers, name) for name in ("before_act", "observe"))
    if settings.stop_on_success:
        observe.insert(0, partial(end_successes, envs, success_keys(settings)))
    lineup = Lineup(episodes, envs.rows, actor.rows_at_once // episodes.step)
    while lineup.due or step.playing:
        starting = None
        if lineup.due and _between_chunks(step, actor.steps_between_calls):
            starting = lineup.take_due()
            actor.pause()
            envs.reset(starting, step)
            step.playing |= starting
            limits.start(starting, step)
            for row, position in starting.items():
                step.seed[row] = envs.seed + envs.identify(position)[1]
            for observer in observers:
                observer.begin(step, starting)
        step.observation = envs.observe()
        if starting:
            if not played:
                actor.begin_round(step, envs.seed + episodes[0])
            played += len(starting)
        for hook in before_act:
            hook(step)

        actions = act(step)
        if envs.send(actions, step):
            yield
        envs.step(actions, step)
        limits.tick(step)
        for hook in observe:
            hook(step)

        if step.ended:
            ended = [(row, step.playing.pop(row)) for row in step.ended]
            if envs.independent and not actor.in_rounds:
                lineup.refill(ended, actor.acts_alike_in_any_row and envs.rows_are_alike)
    actor.pause()
    return played


def _hooks(observers: Sequence[Observer], name: str) -> list[Callable[[Step], None]]:
    """The observers' methods of this name that do something. Each call costs a cheap env a few percent."""
    return [getattr(each, name) for each in observers if getattr(type(each), name) is not getattr(Observer, name)]


def _between_chunks(step: Step, length: int) -> bool:
    return length == 1 or not step.playing or step.time[next(iter(step.playing))] % length == 0


class TimeLimits:
    """Keeps each row's time, and ends the episodes that reach their env's limit or our cap."""

    def __init__(self, envs: EnvBatch) -> None:
        self._envs, self._cap = envs, envs.cap
        self._limits = np.full(envs.rows, envs.cap)
        self._ones = np.ones(envs.rows, np.int64)
        self._steps_to_next = envs.cap

    def start(self, episodes: dict[int, int], step: Step) -> None:
        if not self._envs.independent:
            return
        for row in episodes:
            step.time[row] = 0
            self._limits[row] = limit = self._envs.last_step(row)
            self._steps_to_next = min(self._steps_to_next, limit)

    def tick(self, step: Step) -> None:
        step.time += self._ones
        self._steps_to_next -= 1
        if self._steps_to_next > 0:
            return
        left = (self._limits - step.time).tolist()
        for row in step.playing:
            if left[row] <= 0:
                is_own = self._envs.time_limit(row) <= self._envs.cap_of(row)
                step.ended.setdefault(row, "truncated" if is_own else "capped")
        self._steps_to_next = min((left[row] for row in step.playing if left[row] > 0), default=self._cap)
