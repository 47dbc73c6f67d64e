"""Several steps at once: a history of observations goes into the policy, and a chunk of actions comes out."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

Act = Callable[[Step], Actions]


class History:
    """Puts each row's earlier observations into the step. Its episode's first stands in for those that it lacks."""

    def __init__(self, act: Act, length: int) -> None:
        self._act, self._length = act, length
        self._frames: list[Tree] = []

    def __call__(self, step: Step) -> Actions:
        latest = trees.map_together(_own, step.observation)
        starting = [row for row in step.playing if step.time[row] == 0]
        if len(starting) == len(step.playing):
            self._frames = [latest] * self._length
        elif starting:
            self._frames = [trees.map_together(partial(_with_rows, starting), each, latest) for each in self._frames]
        self._frames = [*self._frames[1:], latest]
        step.earlier = self._frames[:-1]
        return self._act(step)


class Chunks:
    """Asks for new actions every `length` steps. The loop starts episodes only then, so all rows are in phase."""

    def __init__(self, act: Act, length: int) -> None:
        self._act, self._length = act, length

    def __call__(self, step: Step) -> Actions:
        phase = step.time.item(next(iter(step.playing))) % self._length
        if phase == 0:
            chunk = trees.copied(self._act(step))
            self._steps = [trees.map_leaves(itemgetter((slice(None), at)), chunk) for at in range(self._length)]
        return self._steps[phase]._replace(ahead=tuple(self._steps[phase + 1 :]))  # type: ignore[no-any-return]


def over_time(prepare: Callable[[Tree], Tree], frames: list[Tree], batched: bool) -> Tree:
    """Prepare the frames as `[rows, len(frames), ...]`. One call takes them all, so all meet the same statistics."""
    if not batched:
        return prepare(trees.stack(frames))
    return trees.map_together(partial(_by_row, len(frames)), prepare(trees.concatenate(frames)))


def _own(leaf: Array) -> Array:
    return trees.copy_leaf(leaf) if isinstance(leaf, trees.ARRAYS) else [trees.copied(each) for each in leaf]


def _with_rows(rows: list[int], old: Array, new: Array) -> Array:
    merged = _own(old)
    for row in rows:
        merged[row] = new[row]
    return merged


def _by_row(length: int, leaf: Array) -> Array:
    rows = len(leaf) // length
    if not isinstance(leaf, trees.ARRAYS):
        return [list(leaf[row::rows]) for row in range(rows)]
    swapped = leaf.reshape(length, rows, *leaf.shape[1:]).swapaxes(0, 1)
    return swapped.contiguous() if isinstance(swapped, torch.Tensor) else swapped.copy()
