"""Read one key of `info` for all rows, from single envs' dicts or from a batched env's arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.trees import ARRAYS, Array, Tree, take, to_numpy


class Column(NamedTuple):
    """One key's value in each row."""

    values: NDArray[np.float64 | np.bool_]
    reported: NDArray[np.bool_] | bool
    """Whether each row has reported the key, or just True if all have."""


def look_up(info: object, key: str) -> tuple[Any, Any]:
    """The value under a dotted key and Gymnasium's row mask beside it, each None if absent."""
    if not isinstance(info, dict | Mapping):
        return None, None
    if key in info:
        return info[key], info.get(f"_{key}", None)
    head, dot, rest = key.partition(".")
    return look_up(info.get(head, None), rest) if dot else (None, None)


FINAL_INFO, FINAL_OBS = "final_info", "final_obs"


def final_info(info: object) -> Any:
    """The info of the rows that have just finished under same-step autoreset, or None.

    The top level of such a row already belongs to its next episode.
    """
    return look_up(info, FINAL_INFO)[0]


def without_finals(info: Any) -> Any:
    """The info without the entries in which a batched env reports the episodes that have just finished."""
    if final_info(info) is not None:
        return {key: value for key, value in info.items() if "final_" not in key}
    if isinstance(info, Mapping) and FINAL_OBS in info:
        return {key: value for key, value in info.items() if key != FINAL_OBS}
    return info


def final_observation(info: Any, row: int) -> Tree:
    """The last observation of a row that a batched env has just reset, or None if its info does not hold it."""
    if not isinstance(info, Mapping):  # One dict for each row, as SB3's or `DictInfoToList`'s.
        return info[row].get("terminal_observation", info[row].get(FINAL_OBS))
    return take(info.get(FINAL_OBS, info.get("final_observation", None)), row)


def dotted_keys(info: object) -> Iterator[str]:
    if isinstance(info, Mapping):
        for key, value in info.items():
            if not str(key).startswith("_"):
                nested = [f"{key}.{inner}" for inner in dotted_keys(value)]
                yield from nested or [str(key)]


def column_of_rows(infos: Sequence[Any], key: str, rows: Iterable[int], strict: bool) -> Column | None:
    """One key's column, from a dict for each row. Without `strict`, a value that is no number counts as absent."""
    if "." in key:
        return _column(
            {row: value for row in rows if (value := look_up(infos[row], key)[0]) is not None}, infos, key, strict
        )
    return _column({row: infos[row][key] for row in rows if infos[row] and key in infos[row]}, infos, key, strict)


class BatchInfo:
    """A batched env's info of one step."""

    def __init__(self, info: Any, done: NDArray[np.bool_], on_host: Mapping[int, Array]) -> None:
        """`on_host` holds tensors that were already read from the device, by their `id`."""
        self._info, self._done, self._on_host = info, done, on_host

    def column(self, key: str, rows: Iterable[int], strict: bool) -> Column | None:
        info, done = self._info, self._done
        if not isinstance(info, Mapping):
            return column_of_rows(info, key, rows, strict)
        current = self._read(info, key, strict)
        if (of_finished := final_info(info)) is None:
            return current
        final, silent = self._read(of_finished, key, strict), Column(np.zeros(len(done)), False)
        if final is None and current is None:
            return None
        return Column(*(np.where(done, *pair) for pair in zip(final or silent, current or silent, strict=True)))

    def _read(self, info: Any, key: str, strict: bool) -> Column | None:
        count = len(self._done)
        if not isinstance(info, Mapping):
            return column_of_rows(info, key, range(count), strict)
        value, mask = look_up(info, key)
        if value is None:
            return None
        if isinstance(value, ARRAYS) and value.dtype != np.dtype(object) and value.shape in ((count,), (count, 1)):
            values = np.asarray(self._host(value), np.float64).reshape(count)
            return Column(values, True if mask is None else np.asarray(self._host(mask), bool).reshape(count))
        by_row = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if by_row and len(value) == count:
            return _column(dict(enumerate(value)), value, key, strict)
        if count == 1:
            return _column({0: value}, [value], key, strict)
        if strict:
            raise _not_a_number(key, value)
        return None

    def _host(self, array: Array) -> Array:
        return self._on_host[id(array)] if id(array) in self._on_host else to_numpy(array)


def _column(found: Mapping[int, Any], rows: Sequence[Any], key: str, strict: bool) -> Column | None:
    if not found:
        return None
    column = Column(np.zeros(len(rows)), reported := np.zeros(len(rows), bool))
    for row, value in found.items():
        number = value.item() if isinstance(value, ARRAYS) and all(size == 1 for size in value.shape) else value
        if isinstance(number, _NUMBERS):
            column.values[row], reported[row] = number, True
        elif strict and value is not None:
            raise _not_a_number(key, value)
    return column


_NUMBERS = (float, int, np.number, np.bool_)


def _not_a_number(key: str, value: object) -> EvalError:
    found = f"has shape {tuple(value.shape)}" if isinstance(value, ARRAYS) else f"is a {type(value).__name__}"
    return EvalError(f"info[{key!r}] must be one number for each env, but {found}. Dots reach nested keys.")
