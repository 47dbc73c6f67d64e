"""Success and metrics from the `info` of a batched env, kept as one array for each key on the env's device."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_eval_callback.envs.info import SUCCESS_KEYS, dotted_keys, look_up, not_a_scalar, scalar
from rl_eval_callback.trees import ARRAYS, to_numpy

HOST_DEVICES = ("cpu",)

Column = tuple[Any, Any]
"""Each row's value, and whether that row reported one."""


class Arrays:
    """Makes per-row arrays where the env is: tensors on an accelerator, or else NumPy's, which are quicker."""

    def __init__(self, rows: int, device: torch.device | None) -> None:
        self.rows = rows
        self.device = None if device is None or device.type in HOST_DEVICES else device
        self.xp: Any = np if self.device is None else torch

    def of(self, values: Any, dtype: str) -> Any:
        if self.device is None:
            array = np.asarray(to_numpy(values), dtype=dtype)
        else:
            array = torch.as_tensor(values, dtype=getattr(torch, dtype), device=self.device)  # type: ignore[assignment]
        return array if array.ndim == 1 else array.reshape(self.rows)

    def full(self, value: float, dtype: str) -> Any:
        return self.of(np.full(self.rows, value), dtype)


class InfoColumns:
    """What one round's infos have said about each row's first episode."""

    def __init__(self, arrays: Arrays, info_keys: Mapping[str, str]) -> None:
        self._arrays = arrays
        self._info_keys = info_keys
        self._running = [(key, how) for key, how in info_keys.items() if how != "last"]
        self._everywhere = arrays.full(True, "bool")
        self._columns: dict[tuple[str, str], Column] = {}

    def add(self, info: Any, playing: Any, done: Any) -> None:
        """Count a step of the rows in `playing`."""
        if not len(info):
            return
        for key in SUCCESS_KEYS:
            self._fold(("once", key), "max", self._read(info, key, done), playing)
        for key, how in self._running:
            self._fold(("info", key), how, self._read(info, key, done), playing)

    def finish(self, info: Any, ending: Any, done: Any) -> None:
        """Keep this step's values as the last of the rows in `ending`."""
        for key in SUCCESS_KEYS:
            self._fold(("last", key), "last", self._read(info, key, done), ending)
        for key in sorted(_metric_keys(info) - self._info_keys.keys()):
            self._fold(("info", key), "last", self._read(info, f"metrics.{key}", done, strict=False), ending)
        for key, how in self._info_keys.items():
            if how == "last":
                self._fold(("info", key), "last", self._read(info, key, done), ending)

    def successes(self, when: str) -> list[bool | None]:
        """`when` is "last" or "once"."""
        found: list[bool | None] = [None] * self._arrays.rows
        for key in reversed(SUCCESS_KEYS):
            if (when, key) in self._columns:
                values, counts = (part.tolist() for part in self._columns[when, key])
                found = [value > 0 if count else old for value, count, old in zip(values, counts, found, strict=True)]
        return found

    def values(self) -> list[dict[str, float]]:
        found: list[dict[str, float]] = [{} for _ in range(self._arrays.rows)]
        for (group, key), (values, counts) in self._columns.items():
            if group == "info":
                averaged = self._info_keys.get(key) == "mean"
                for row, value, count in zip(found, values.tolist(), counts.tolist(), strict=True):
                    if count:
                        row[key] = value / count if averaged else value
        return found

    def _fold(self, name: tuple[str, str], how: str, column: Column | None, rows: Any) -> None:
        if column is None:
            return
        xp, (values, reported) = self._arrays.xp, column
        rows = rows if reported is self._everywhere else rows & reported
        if name not in self._columns:
            self._columns[name] = self._arrays.full(-math.inf if how == "max" else 0, "float64"), rows * 0
        kept, counts = self._columns[name]
        new = values if how == "last" else xp.maximum(kept, values) if how == "max" else kept + values
        self._columns[name] = xp.where(rows, new, kept), counts + rows

    def _read(self, info: Any, key: str, done: Any, strict: bool = True) -> Column | None:
        current = self._column(info, key, strict)
        if not isinstance(info, Mapping) or "final_info" not in info:
            return current
        # Under same-step autoreset, the top level of a finished row belongs to its next episode.
        final = self._column(info["final_info"], key, strict)
        if final is None:
            return None if current is None else (current[0], current[1] & ~done)
        if current is None:
            return final[0], final[1] & done
        where = self._arrays.xp.where
        return where(done, final[0], current[0]), where(done, final[1], current[1])

    def _column(self, info: Any, key: str, strict: bool) -> Column | None:
        arrays = self._arrays
        value, mask = (
            look_up(info, key) if isinstance(info, Mapping) else ([look_up(row, key)[0] for row in info], None)
        )
        if value is None:
            return None
        if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
            numbers = [scalar(item) for item in value]
            if len(numbers) == arrays.rows and any(number is not None for number in numbers):
                reported = [number is not None for number in numbers]
                return arrays.of([number or 0.0 for number in numbers], "float64"), arrays.of(reported, "bool")
            if all(item is None for item in value):
                return None
        elif isinstance(value, ARRAYS) and tuple(value.shape) in ((arrays.rows,), (arrays.rows, 1)):
            return arrays.of(value, "float64"), self._everywhere if mask is None else arrays.of(mask, "bool")
        elif arrays.rows == 1 and (number := scalar(value)) is not None:
            return arrays.full(number, "float64"), self._everywhere
        if strict:
            raise not_a_scalar(key, value)
        return None


def _metric_keys(info: Any) -> set[str]:
    if isinstance(info, Mapping):
        return set(dotted_keys(info.get("metrics", None))) | _metric_keys(info.get("final_info", ()))
    return {key for row in info if row for key in _metric_keys(row)}
