"""What an evaluation keeps of itself for a checkpoint: a few observations with their answers, and its first steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.policies.trying import Stage
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

_MOST_OBSERVATIONS = 64
_MOST_BYTES = 3 * 2**19
_ROWS_OF_A_STEP = 8
_OPENING_STEPS = 16


class Questions(NamedTuple):
    """The parts of a `Step` that a policy's first answer depends on, with a row for each observation."""

    observation: Tree
    mask: Array | None
    task: list[str | None]
    info: Any


class Answers(NamedTuple):
    """The policy's answers to the `Questions`, as at an episode's start, with each random draw at its centre."""

    actions: list[Array]
    """Each part of the action, as `[questions, values]`."""
    scores: Array | None
    """The last floats that a choice was made from, in that shape."""
    batch_size: int
    is_half_precision: bool
    noise: str | None
    """If some draws had no centre, what their values depend on: the device and the precision."""


@dataclass(frozen=True)
class Sample:
    stage: Stage
    questions: Questions
    answers: Answers


class Opening(NamedTuple):
    """A few numbers for each of the first episode's first steps."""

    start: tuple[str | None, int, int]
    """The task, the seed, and how many rows share that seed."""
    observations: list[list[float]]
    """The mean and the standard deviation of each observation."""
    actions: list[list[float]]
    rewards: list[float]


class Sampler(Observer):
    """Keeps observations from ever later steps, since the first ones of all episodes are often much alike."""

    def __init__(self, envs: EnvBatch) -> None:
        self._kept: list[Questions] = []
        self._rows: list[int] = []
        self._room, self._time, self._next = _MOST_OBSERVATIONS, 0, 1
        start = envs.identify(0)[0], envs.seed, 1 if envs.independent else envs.rows
        self.opening, self._is_opening = Opening(start, [], [], []), True

    def before_act(self, step: Step) -> None:
        self._time += 1
        if self._is_opening:
            values = trees.flat_values(trees.take(step.observation, 0))
            self.opening.observations.append([float(values.mean()), float(values.std())] if values.size else [])
        if self._time == self._next and self._room:
            self._keep(step)

    def observe(self, step: Step) -> None:
        if self._rows:  # The mask is asked for only as the policy acts.
            self._kept[-1] = self._kept[-1]._replace(mask=_copy_rows(step.mask, self._rows))
            self._rows = []
        if self._is_opening:
            self.opening.actions.append(trees.flat_values(trees.take(step.action, 0)).tolist())
            self.opening.rewards.append(float(step.reward[0]))
            self._is_opening = 0 not in step.ended and self._time < _OPENING_STEPS

    def questions(self, with_info: bool) -> Questions:
        observations, masks, tasks, infos = zip(*self._kept, strict=True)
        mask = None if any(each is None for each in masks) else trees.concatenate(list(masks))
        is_by_row = with_info and isinstance(infos[0], list)
        info = [each for rows in infos for each in rows] if is_by_row else None
        return Questions(trees.concatenate(list(observations)), mask, [each for rows in tasks for each in rows], info)

    def _keep(self, step: Step) -> None:
        if not self._kept:
            size = sum(leaf.nbytes for _, leaf in trees.leaves(trees.take(step.observation, [0])))
            self._room = min(max(_MOST_BYTES // max(size, 1), 1), _MOST_OBSERVATIONS)
        rows = self._rows = list(step.playing)[: min(_ROWS_OF_A_STEP, self._room)]
        info = [trees.copied(step.info[row]) for row in rows] if isinstance(step.info, list) else None
        self._kept.append(Questions(_copy_rows(step.observation, rows), None, [step.task[row] for row in rows], info))
        self._room -= len(rows)
        self._next = self._time + max(self._time * len(rows) // _ROWS_OF_A_STEP, 1)


def _copy_rows(batch: Tree, rows: list[int]) -> Tree:
    """A copy of these rows, on the CPU."""
    return trees.map_leaves(
        lambda leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf, trees.take(batch, rows)
    )


def step_for(questions: Questions, rows: list[int]) -> Step:
    """A `Step` of these rows of the questions, each as the first step of an episode."""
    observation, mask = trees.take(questions[:2], rows)
    task = [questions.task[row] for row in rows]
    info: list[Any] = [{} if questions.info is None else questions.info[row] for row in rows]
    count = len(rows)
    playing = dict(enumerate(range(count)))
    return Step(observation, None, np.zeros(count), np.zeros(count, np.int64), info, task, mask, playing=playing)
