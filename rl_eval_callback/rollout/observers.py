"""Observers see each `Step`. Each is written once, for single and batched envs alike.

Those that add up keep one total for each row, cleared when an episode begins there and read when it ends. So what an
idle row goes on reporting never counts.
"""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.results import Episode
from rl_eval_callback.support import trees

OnStep = Callable[[Any], object]
"""A function that is called with the `info` of each `env.step`."""
OnProgress = Callable[[int, int], None]
"""A function that is called with the number of finished episodes, and the step of the longest running one."""

PROGRESS_INTERVAL_S = 0.2


class Observer:
    """Sees each `Step`, and changes nothing in it."""

    def begin(self, step: Step, rows: Collection[int]) -> None:
        """Called when these rows have just been reset."""

    def before_act(self, step: Step) -> None:
        """Called before the policy. Only here is `step.observation` safe to read, since a step may overwrite it."""

    def observe(self, step: Step) -> None:
        """Called when the playing rows have just been stepped."""


def clear(totals: trees.Array, rows: Collection[int], value: float = 0) -> None:
    if len(rows) > 8:
        totals[list(rows)] = value
    else:  # Quicker, for the few rows that most steps start.
        for row in rows:
            totals[row] = value


class Scores(Observer):
    """Makes each episode's record. It goes first, so that the others can add to the record."""

    def __init__(self, envs: EnvBatch) -> None:
        self._envs = envs
        self._returns = np.zeros(envs.rows)
        self.episodes: dict[int, Episode] = {}
        self.steps = 0

    def begin(self, step: Step, rows: Collection[int]) -> None:
        clear(self._returns, rows)

    def observe(self, step: Step) -> None:
        self._returns += step.reward
        for row, how in step.ended.items():
            position, steps, (reward, length) = step.playing[row], step.time.item(row), self._envs.finish_episode(row)
            task, index = self._envs.identify(position)
            reward = self._returns.item(row) if reward is None else reward
            self.episodes[position] = Episode(index, self._envs.seed + index, reward, length or steps, how, task=task)
            self.steps += steps


class OutOfBounds(Observer):
    """Counts the steps on which the policy's action left a bounded `Box`. It compares many steps at once."""

    def __init__(self, envs: EnvBatch) -> None:
        self._space = envs.action_space
        self._counts = np.zeros(envs.rows)
        self._uncounted: list[trees.Array] = []
        self._steps_at_once = 2**12 // envs.rows
        self.counts: dict[int, tuple[float, int]] = {}

    @staticmethod
    def applies_to(space: object) -> bool:
        return isinstance(space, spaces.Box) and bool(space.bounded_below.any() or space.bounded_above.any())

    def begin(self, step: Step, rows: Collection[int]) -> None:
        self._count()
        clear(self._counts, rows)

    def observe(self, step: Step) -> None:
        self._uncounted.append(step.unclipped.copy())
        if step.ended or len(self._uncounted) > self._steps_at_once:
            self._count()
            self.counts |= {step.playing[row]: (self._counts.item(row), step.time.item(row)) for row in step.ended}

    def _count(self) -> None:
        if self._uncounted:
            floats = np.array(self._uncounted).reshape(len(self._uncounted), len(self._counts), -1)
            # In the actions' own type, in which a bound may round.
            low, high = (
                np.asarray(each, np.result_type(floats, np.float16)).ravel()
                for each in (self._space.low, self._space.high)
            )
            by_action = np.ascontiguousarray(floats.transpose(2, 0, 1))  # NumPy is slow along a short last axis.
            self._counts += ((by_action < low[:, None, None]) | (by_action > high[:, None, None])).any(0).sum(0)
            self._uncounted = []


class Repetition(Observer):
    """Notices if every episode of a task is the same one. It stops looking at the first difference in any."""

    def __init__(self) -> None:
        self._paths: dict[str | None, list[int]] = {}
        self._differs = False

    @property
    def paths(self) -> set[tuple[str | None, int | None]]:
        return {(task, None if self._differs else hash(tuple(path))) for task, path in self._paths.items()}

    def before_act(self, step: Step) -> None:
        if self._differs:
            return
        for row in step.playing:
            path, number = self._paths.setdefault(step.task[row], []), step.time.item(row)
            seen = trees.digest(trees.take(step.observation, row))
            if number == len(path):
                path.append(seen)
            elif path[number] != seen:
                self._differs = True
                return


class Progress(Observer):
    """Reports now and then, which also shows that a worker is alive."""

    def __init__(self, on_progress: OnProgress) -> None:
        self.finished: Mapping[int, Episode] = {}
        self._on_progress = on_progress
        self._due = time.monotonic() + PROGRESS_INTERVAL_S

    def observe(self, step: Step) -> None:
        if time.monotonic() >= self._due:
            running = [row for row in step.playing if row not in step.ended]
            self.heartbeat(int(step.time[running].max(initial=0)))

    def heartbeat(self, steps: int = 0) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + PROGRESS_INTERVAL_S
            self._on_progress(len(self.finished), steps)
