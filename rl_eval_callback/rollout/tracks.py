"""What the rows in play have seen and done so far, kept only until each one's episode ends."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.info import final_info
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

Path = tuple[str, ...]
Entry = tuple[Path, Array, Array]
"""A path in the episode's TensorDict, some rows, and this step's values for them."""


class Track:
    """One value over time, for each row. It is 0 at the steps that did not report it."""

    def __init__(self, rows: int, first: Array) -> None:
        self._values = np.zeros((rows, 16, *first.shape[1:]), first.dtype)
        self.reported = np.zeros(rows, bool)

    def put(self, rows: Array, times: Array, values: Array) -> None:
        _, capacity, *shape = self._values.shape
        if len(shape) != values.ndim - 1:
            return
        steps = capacity if times.max() < capacity else 2 * int(times.max())
        wanted = (len(self._values), steps, *map(max, shape, values.shape[1:]))
        if wanted != self._values.shape or not np.can_cast(values.dtype, self._values.dtype):
            before, self._values = self._values, np.zeros(wanted, np.result_type(self._values, values))
            self._values[tuple(map(slice, before.shape))] = before
        self._values[(rows, times, *map(slice, values.shape[1:]))] = values
        self.reported[rows] = True

    def pop(self, row: int, length: int) -> Array:
        values, kept = np.zeros((length, *self._values.shape[2:]), self._values.dtype), self._values[row, :length]
        values[: len(kept)] = kept
        kept[...], self.reported[row] = 0, False
        return values


def entries_of(name: str, batch: Tree, step: Step) -> Iterator[Entry]:
    """For the rows that are playing. A list holds one tree for each row."""
    rows = np.fromiter(step.playing, int)
    if isinstance(batch, list):
        for row in rows:
            yield from ((path, row[None], value[None]) for path, value, _ in _numbers((name,), batch[row]))
        return
    for path, values, mask in _numbers((name,), batch):
        if values.shape[:1] == step.time.shape:
            reporting = rows if mask is None else rows[trees.to_numpy(mask)[rows]]
            if len(reporting):
                yield path, reporting, values[reporting]


def info_entries(step: Step) -> Iterator[Entry]:
    """Each row's own, also if it has finished."""
    info, of_finished = step.info, final_info(step.info)
    if of_finished is None:
        yield from entries_of("info", list(info) if isinstance(info, tuple) else info, step)
        return
    current = {key: value for key, value in info.items() if "final_" not in key}
    for part, has_ended in ((current, False), (of_finished, True)):
        playing = {row: index for row, index in step.playing.items() if (row in step.ended) == has_ended}
        rows = Step(None, None, None, step.time, None, playing=playing)
        yield from entries_of("info", part if isinstance(part, Mapping) else list(part), rows)


def _numbers(path: Path, tree: Any, mask: Array = None) -> Iterator[tuple[Path, Array, Array]]:
    """Each with the row mask that Gymnasium keeps beside it."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            if not (isinstance(key, str) and key.startswith("_") and key[1:] in tree):
                yield from _numbers((*path, str(key)), value, tree.get(f"_{key}", None))
    elif isinstance(tree, tuple | list) and not all(isinstance(each, int | float | np.generic) for each in tree):
        for position, value in enumerate(tree):
            yield from _numbers((*path, str(position)), value)
    elif isinstance(tree, (*trees.ARRAYS, int, float, np.generic, tuple, list)):
        values = np.asarray(trees.to_numpy(tree))
        if values.dtype.kind in "biuf":
            yield path, values, mask
