"""The observer that reads success, `info["metrics"]` and `info_keys`."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.envs.info import FINAL_INFO, Column, dotted_keys, final_info, look_up
from rl_eval_callback.errors import EvalError, did_you_mean
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.results import Episode
from rl_eval_callback.rollout.observers import Observer, clear
from rl_eval_callback.rollout.success import success_column, success_keys
from rl_eval_callback.settings import Settings

_BY_ROW = (list, tuple)


def _success_keys(settings: Settings, agent: Agent) -> tuple[str, ...]:
    return success_keys(settings) if agent.success is None else ()


def keys_of_every_step(settings: Settings, agent: Agent) -> list[str]:
    return [*_success_keys(settings, agent), *(key for key, how in settings.info_keys.items() if how != "last")]


class Total:
    """The sum or the maximum of what each row has reported. A NaN stays in either."""

    def __init__(self, rows: int, how: str) -> None:
        self._how, self._blank = how, -math.inf if how == "max" else 0.0
        self._values, self._counts = np.full(rows, self._blank), np.zeros(rows)

    def clear(self, rows: Collection[int]) -> None:
        clear(self._values, rows, self._blank)
        clear(self._counts, rows)

    def add(self, column: Column) -> None:
        combine = np.maximum if self._how == "max" else np.add
        combine(self._values, column.values, out=self._values, where=column.reported)
        self._counts += column.reported

    def of(self, row: int) -> float | None:
        count = self._counts.item(row)
        return self._values.item(row) / (count if self._how == "mean" else 1) if count else None


class InfoValues(Observer):
    def __init__(self, envs: EnvBatch, settings: Settings, agent: Agent, episodes: Mapping[int, Episode]) -> None:
        info_keys = settings.info_keys
        self._success_keys, self._named_success = _success_keys(settings, agent), settings.success_key
        self._stops_on_success = settings.stop_on_success
        self._envs, self._info_keys, self._episodes = envs, info_keys, episodes
        self._totals = {key: Total(envs.rows, how) for key, how in info_keys.items() if how != "last"}
        self._success_once: Total | None = None
        self._last_infos: list[Any] = []
        keys = keys_of_every_step(settings, agent)
        self._heads = {*keys, *(key.partition(".")[0] for key in keys), FINAL_INFO}

    def begin(self, step: Step, rows: Collection[int]) -> None:
        for total in filter(None, (self._success_once, *self._totals.values())):
            total.clear(rows)

    def observe(self, step: Step) -> None:
        if not _has_any(step.info, self._heads):
            if step.ended:
                self._finish(step, None)
            return
        success = success_column(self._envs, step, self._success_keys)
        if success is not None:
            self._success_once = self._success_once or Total(self._envs.rows, "max")
            self._success_once.add(success)
        for key, total in self._totals.items():
            if (column := self._envs.column(step, key, step.playing)) is not None:
                total.add(column)
        if step.ended:
            self._finish(step, success)

    def refuse_misspelt(self) -> None:
        """Refuse a missing key that nearly matches a present one. Other keys may be missing because they are rare."""
        unreported = self._info_keys.keys() - {key for episode in self._episodes.values() for key in episode.info}
        if self._named_success and self._success_once is None:
            unreported.add(self._named_success)
        infos = (each for info in self._last_infos for each in (info if isinstance(info, list) else [info]))
        present = {key.removeprefix(f"{FINAL_INFO}.") for info in infos if unreported for key in dotted_keys(info)}
        for key in sorted(unreported - present):
            if hint := did_you_mean(key, present - self._info_keys.keys(), cutoff=0.85):
                setting = "success" if key == self._named_success else "info_keys"
                raise EvalError(f"`{setting}` names {key!r}, which the env does not report.{hint}")

    def _finish(self, step: Step, success: Column | None) -> None:
        envs, ended = self._envs, step.ended
        self._last_infos = envs.infos(step, ended)
        if (
            not self._totals
            and not self._success_once
            and not any(each is not None and len(each) for each in self._last_infos)
        ):
            return
        metrics = sorted({name for info in self._last_infos for name in _metric_names(info)} - self._info_keys.keys())
        columns = {name: envs.column(step, f"metrics.{name}", ended, strict=False) for name in metrics}
        columns |= {key: envs.column(step, key, ended) for key, how in self._info_keys.items() if how == "last"}
        for row in ended:
            episode = self._episodes[step.playing[row]]
            if self._success_once is not None:
                last, once = _value(success, row), self._success_once.of(row)
                episode.success = None if last is None else bool(last)
                episode.success_once = None if once is None else bool(once)
                if last and self._stops_on_success:
                    episode.ended = "succeeded"  # Also where the env or a limit ended it on that step.
            if columns or self._totals:
                values = {key: _value(column, row) for key, column in columns.items()}
                values |= {key: total.of(row) for key, total in self._totals.items()}
                episode.info = {key: value for key, value in values.items() if value is not None}


def _has_any(info: Any, keys: set[str]) -> bool:
    if isinstance(info, _BY_ROW):
        return any(info) and not all(map(keys.isdisjoint, filter(None, info)))
    return not keys.isdisjoint(info.keys())


def _value(column: Column | None, row: int) -> float | None:
    reported = column is not None and (column.reported is True or column.reported[row])  # type: ignore[index]
    return column.values.item(row) if column is not None and reported else None


def _metric_names(info: object) -> set[str]:
    if isinstance(info, list | tuple | np.ndarray):
        return {name for each in info for name in _metric_names(each)}
    final, metrics = final_info(info), look_up(info, "metrics")[0]
    return set(dotted_keys(metrics)) | (set() if final is None else _metric_names(final))
