"""What W&B is given beyond scalars: axes, the best score, a histogram, a table of episodes and videos."""

import io
import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rl_eval_callback.errors import quote
from rl_eval_callback.results import EvalResult, is_task_metric, tasks_from_the_worst

TABLE_ROWS = 200
TABLE_INTERVAL_S = 30  # A table is an artifact, and costs as much as a small evaluation.
TRAINER_AXIS = "trainer/global_step"


class WandbReport:
    def __init__(self, logger: Any, prefix: str, own_axis: bool, key_prefix: str, logs_step: bool) -> None:
        self._logger = logger
        self._prefix = prefix
        self._key_prefix = key_prefix
        self._axis = self._stored(f"{prefix}/step") if own_axis or not logs_step else TRAINER_AXIS
        self._defined: set[str] = set()
        self._next_table = -math.inf
        self._unlogged_table: tuple[EvalResult, int] | None = None

    def log(self, scalars: dict[str, float], result: EvalResult | None, step: int) -> None:
        import wandb

        row: dict[str, Any] = dict(scalars)
        if result is not None:
            row[f"{self._prefix}/returns"] = wandb.Histogram(np_histogram=histogram(result))
            with videos_may_fail():
                if videos := [_video(result, index) for index in result.videos]:
                    row[f"{self._prefix}/videos"] = videos
            self._unlogged_table = result, step
            if time.monotonic() >= self._next_table:
                row |= self._take_table()
        self._define(row)
        self._logger.log_metrics(row, step)  # In one call, since each call is a row.

    def log_best(self, summary: dict[str, float]) -> None:
        """Put the best scores into the run's summary, as plain numbers that a sweep can rank by."""
        best = {self._stored(f"{self._prefix}/{name}"): value for name, value in summary.items()}
        self._logger.experiment.summary.update(best)

    def finish(self) -> None:
        """Log the last evaluation's table, if that was held back."""
        if self._unlogged_table is not None:
            step = self._unlogged_table[1]
            self._logger.log_metrics(self._take_table(), step)

    def _take_table(self) -> dict[str, Any]:
        import wandb

        assert self._unlogged_table is not None
        result, self._unlogged_table = self._unlogged_table[0], None
        self._next_table = time.monotonic() + TABLE_INTERVAL_S
        ranked = sorted(result.episodes, key=lambda episode: episode.reward)
        # Evenly through the ranking, so the worst and the best are always there.
        ranks = np.linspace(0, len(ranked) - 1, min(len(ranked), TABLE_ROWS)).round().astype(int)
        episodes, columns = [ranked[rank] for rank in ranks], ["seed", "return", "length", "success", "ended"]
        rows: list[list[Any]] = [[each.seed, each.reward, each.length, each.success, each.ended] for each in episodes]
        tables = {}
        if tasks := tasks_from_the_worst(result):
            columns, rows = ["task", *columns], [[each.task, *row] for each, row in zip(episodes, rows, strict=True)]
            names = list(filter(is_task_metric, result.metrics))
            by_task = [[task, *(result.metrics.get(f"{task}/{name}") for name in names)] for task in tasks]
            tables[f"{self._prefix}/tasks"] = wandb.Table(["task", *names], data=by_task)
        return tables | {f"{self._prefix}/episodes": wandb.Table(list(columns), data=rows)}

    def _define(self, keys: Iterable[str]) -> None:
        # By exact name: a glob does not reliably win over the `*` that Lightning defines.
        run = self._logger.experiment
        for key in (self._axis, *map(self._stored, keys)):
            if key not in self._defined:
                self._defined.add(key)
                run.define_metric(key, step_metric=None if key == self._axis else self._axis)

    def _stored(self, key: str) -> str:
        return self._key_prefix + key


def histogram(result: EvalResult) -> tuple[Any, Any]:
    low, high = result.metrics["min_reward"], result.metrics["max_reward"]
    # Returns that differ only by rounding cannot be cut into bins.
    margin = 0.0 if high - low > 1e-9 * max(abs(low), abs(high)) else max(0.5, 1e-6 * abs(low))
    return np.histogram(result.returns, bins=32, range=(low - margin, high + margin))


@contextmanager
def videos_may_fail() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Remote stores have errors of their own.
        warnings.warn(f"The videos could not be saved; the scores stand. ({quote(error)})", stacklevel=1)


def _video(result: EvalResult, index: int) -> Any:
    import wandb

    episode = result.episodes[index]
    caption = f"seed {episode.seed}: return {episode.reward:.5g}, {episode.length} steps, {episode.ended}"
    caption = caption if episode.task is None else f"{episode.task}, {caption}"
    return wandb.Video(io.BytesIO(result.videos[index]), format="mp4", caption=caption)
