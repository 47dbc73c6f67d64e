"""What the rows in play have seen and done so far, kept only until each one's episode ends."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.info import final_info, without_finals
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

Path = tuple[str, ...]
Entry = tuple[Path, Array, Array]
"""A path in the episode's TensorDict, some rows, and this step's values for them."""

HIDDEN_REWARD = (
    "This env shows its raw reward only as each episode's total, so {} it by step. Leave the wrappers that reshape "
    "reward out of the evaluation env."
)
_LARGE_BYTES_A_STEP = 2**14


class Track:
    """One value over time, for each row. It is 0 at the steps that did not report it."""

    def __init__(self, rows: int, first: Array) -> None:
        self._values = np.zeros((rows, 16, *first.shape[1:]), first.dtype)
        self.lengths = np.zeros(rows, np.int64)
        """For each row, the number of steps up to the last that reported the value."""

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
        self.lengths[rows] = times + 1

    def of(self, row: int, length: int) -> Array:
        values, kept = np.zeros((length, *self._values.shape[2:]), self._values.dtype), self._values[row, :length]
        values[: len(kept)] = kept
        return values

    def clear(self, row: int) -> None:
        self._values[row, : self.lengths[row]], self.lengths[row] = 0, 0


class Tracks(Observer):
    """Records each row's episode, for the observers after it to read when that ends."""

    def __init__(self, wanted: Collection[Path] | None) -> None:
        """Of the large values, such as images, only those `wanted` are recorded. None records them all."""
        self._wanted = wanted
        self._tracks: dict[Path, Track] = {}
        self.left_out: dict[Path, Array] = {}
        """An example of each value that is not recorded."""

    def begin(self, step: Step, rows: Collection[int]) -> None:
        for track in self._tracks.values():
            for row in rows:
                track.clear(row)

    def before_act(self, step: Step) -> None:
        self.record(entries_of("observation", step.observation, step), step.time)

    def observe(self, step: Step) -> None:
        entries = (*entries_of("action", step.action, step), *entries_of("reward", step.reward, step))
        self.record((*entries, *info_entries(step)), step.time - 1)

    def record(self, entries: Iterable[Entry], times: Array) -> None:
        for path, rows, values in entries:
            if path not in self._tracks and path not in self.left_out:
                is_large = values[0].nbytes * len(times) > _LARGE_BYTES_A_STEP and path[0] != "reward"
                if is_large and self._wanted is not None and path not in self._wanted:
                    self.left_out[path] = values[0]
                else:
                    self._tracks[path] = Track(len(times), values)
            if path in self._tracks:
                self._tracks[path].put(rows, times[rows], values)

    def values(self, row: int, steps: int, observations: int) -> dict[Path, Array]:
        """Copies of all that this row's episode has reported, with so many steps and observations."""
        return {
            path: track.of(row, observations if path[0] == "observation" else steps)
            for path, track in self._tracks.items()
            if track.lengths[row]
        }

    def entries_at(self, name: str, row: int, time: int) -> Iterator[Entry]:
        for path, track in self._tracks.items():
            if path[0] == name:
                yield path, np.array([row]), track.of(row, time + 1)[time:]


def adds_up(rewards: Array, total: float) -> bool:
    """Whether the rewards of the steps are the ones that were scored."""
    return math.isclose(rewards.sum(), total, rel_tol=1e-5, abs_tol=1e-5 * np.abs(rewards).sum())


def tensordict_of(values: Mapping[Path, Array]) -> Any:
    """A TensorDict on the values' own memory. Info values are also at the top level, where names allow."""
    from tensordict import TensorDict

    names = {path[0] for path in values}
    aliases = {path[1:]: each for path, each in values.items() if path[0] == "info" and path[1] not in names}
    return TensorDict({**values, **aliases}, batch_size=[len(values["reward",])])


def entries_of_row(name: str, batch: Tree, row: int) -> Iterator[Entry]:
    """The entries of one row, from a batch or a list that holds only that row."""
    is_list = isinstance(batch, list)
    for path, values, _ in _numbers((name,), batch[0] if is_list else batch):
        yield path, np.array([row]), values[None] if is_list else values


def entries_of(name: str, batch: Tree, step: Step) -> Iterator[Entry]:
    """The entries of the rows that are playing. A list holds one tree for each row."""
    rows = np.fromiter(step.playing, int)
    if isinstance(batch, list):
        for row in rows:
            yield from entries_of_row(name, [batch[row]], row)
        return
    for path, values, mask in _numbers((name,), batch):
        if values.shape[:1] == step.time.shape:
            reporting = rows if mask is None else rows[trees.to_numpy(mask)[rows]]
            if len(reporting):
                yield path, reporting, values[reporting]


def info_entries(step: Step) -> Iterator[Entry]:
    """The entries of each row's info. For a row that has finished, that is its last step's info."""
    info, of_finished = without_finals(step.info), final_info(step.info)
    if of_finished is None:
        yield from entries_of("info", list(info) if isinstance(info, tuple) else info, step)
        return
    for part, has_ended in ((info, False), (of_finished, True)):
        playing = {row: index for row, index in step.playing.items() if is_ended_by_env(step, row) == has_ended}
        rows = Step(None, None, None, step.time, None, playing=playing)
        yield from entries_of("info", part if isinstance(part, Mapping) else list(part), rows)


def is_ended_by_env(step: Step, row: int) -> bool:
    """Whether the env itself has ended the row's episode. Only then may a batched env have reset the row."""
    return step.ended.get(row) in ("terminated", "truncated")


def _numbers(path: Path, tree: Any, mask: Array = None) -> Iterator[tuple[Path, Array, Array]]:
    """Each array of numbers in the tree, with its path and the row mask that Gymnasium keeps beside it."""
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
