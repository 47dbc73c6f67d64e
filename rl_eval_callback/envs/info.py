"""Success and metrics from the `info` of a single env."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rl_eval_callback.errors import EvalError, did_you_mean
from rl_eval_callback.trees import ARRAYS

SUCCESS_KEYS = ("success", "is_success")


def look_up(info: Any, key: str) -> tuple[Any, Any]:
    """The value under a dotted key and Gymnasium's row mask beside it, each None if absent."""
    if not isinstance(info, Mapping):
        return None, None
    if key in info:
        return info[key], info.get(f"_{key}", None)
    head, dot, rest = key.partition(".")
    return look_up(info.get(head, None), rest) if dot else (None, None)


def scalar(value: Any) -> float | None:
    if isinstance(value, ARRAYS):
        value = value.item() if all(size == 1 for size in value.shape) else None
    return float(value) if isinstance(value, bool | int | float | np.number | np.bool_) else None


def not_a_scalar(key: str, value: Any) -> EvalError:
    found = f"has shape {tuple(value.shape)}" if isinstance(value, ARRAYS) else f"is a {type(value).__name__}"
    return EvalError(f"info[{key!r}] must be one number for each env, but {found}. Dots reach nested keys.")


def dotted_keys(info: Any) -> Iterator[str]:
    if isinstance(info, Mapping):
        for key, value in info.items():
            if not str(key).startswith("_"):
                nested = [f"{key}.{inner}" for inner in dotted_keys(value)]
                yield from nested or [str(key)]


def refuse_misspelt(unreported: set[str], requested: Mapping[str, str], info: Any) -> None:
    """A key may be missing because its event is rare. One that nearly matches a present key is a typo."""
    present = {key.removeprefix("final_info.") for key in dotted_keys(info)}
    for key in sorted(unreported - present):
        if hint := did_you_mean(key, present - requested.keys(), cutoff=0.85):
            raise EvalError(f"`info_keys` names {key!r}, which the env does not report.{hint}")


def _number(info: Any, key: str) -> float | None:
    value, _ = look_up(info, key)
    number = scalar(value)
    if number is None and value is not None:
        raise not_a_scalar(key, value)
    return number


def success_in(info: Mapping[str, Any]) -> bool | None:
    for key in SUCCESS_KEYS:
        if key in info and (number := _number(info, key)) is not None:
            return number > 0
    return None


class Tally:
    """What one episode's infos have said so far."""

    def __init__(self, info_keys: Mapping[str, str]) -> None:
        self._info_keys = info_keys
        self._running = [(key, how) for key, how in info_keys.items() if how != "last"]
        self._values: dict[str, float] = {}
        self._counts: dict[str, int] = {}
        self.success_once: bool | None = None

    def add(self, info: Mapping[str, Any]) -> None:
        if not self.success_once and (success := success_in(info)) is not None:
            self.success_once = success
        for key, how in self._running:
            if (number := _number(info, key)) is not None:
                if key in self._values:
                    number = max(self._values[key], number) if how == "max" else self._values[key] + number
                self._values[key] = number
                self._counts[key] = self._counts.get(key, 0) + 1

    def values(self, last_info: Mapping[str, Any]) -> dict[str, float]:
        metrics = last_info.get("metrics")
        found = {key: scalar(look_up(metrics, key)[0]) for key in dotted_keys(metrics)}
        for key, how in self._info_keys.items():
            if how == "last":
                found[key] = _number(last_info, key)
            elif key in self._values:
                found[key] = self._values[key] / (self._counts[key] if how == "mean" else 1)
        return {key: value for key, value in found.items() if value is not None}
