"""Scores over runs. Each run counts once, however many episodes it played."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rl_eval_callback.cli.ranking import Metric
from rl_eval_callback.cli.runs import Run, grouped, shared_metric
from rl_eval_callback.results import EvalResult
from rl_eval_callback.support.statistics import CONFIDENCE, interquartile_mean, mean_interval, rank_test

ENOUGH_RUNS = 5
FINAL, BEST, HELD_OUT = "final", "best", "held_out"

_RESULT: dict[str, Callable[[Run], EvalResult | None]] = {
    FINAL: lambda run: run.scores[-1].result,
    BEST: lambda run: run.best.result,
    HELD_OUT: lambda run: run.held_out,
}


@dataclass(frozen=True)
class Summary:
    """One score of each run under one path, on one task."""

    group: str
    task: str
    metric: Metric
    scores: list[float]
    kind: str = HELD_OUT
    """Which score of each run this is."""

    @property
    def mean(self) -> float:
        return float(np.mean(self.scores))

    @property
    def iqm(self) -> float:
        return interquartile_mean(np.array(self.scores))

    @property
    def interval(self) -> tuple[float, float]:
        return interval_over_runs(self.scores, self.metric)

    @property
    def too_few_runs(self) -> bool:
        return len(self.scores) < ENOUGH_RUNS


@dataclass(frozen=True)
class Comparison:
    first: Summary
    second: Summary
    probability: float
    """The probability that a run of the first is better than a run of the second. A tie counts half."""
    p_value: float

    @property
    def too_few_runs(self) -> bool:
        """Whether even a clean sweep could be chance, as it could with three runs each."""
        counts = len(self.first.scores), len(self.second.scores)
        return 2 / math.comb(sum(counts), counts[0]) > 1 - CONFIDENCE

    @property
    def verdict(self) -> str:
        if self.p_value > 1 - CONFIDENCE:
            return "tied"
        return "better" if self.probability > 0.5 else "worse"


def interval_over_runs(scores: Sequence[float], metric: Metric) -> tuple[float, float]:
    """The interval of the mean; NaN for a single run. A bootstrap would be far too narrow for so few."""
    interval = mean_interval(np.array(scores)) or (math.nan, math.nan)
    return (max(interval[0], 0.0), min(interval[1], 1.0)) if metric.is_rate else interval


def summaries_of(runs: Sequence[Run], kinds: Iterable[str]) -> list[Summary]:
    """A summary for each task, kind of score and path. A run without a finite score of that kind is left out."""
    summaries = []
    for (task, of_task), kind in itertools.product(grouped(runs, lambda run: run.task).items(), kinds):
        metric = shared_metric(of_task)
        for group, members in grouped(of_task, lambda run: run.group).items():
            values = (result.metrics.get(metric.name, math.nan) for result in filter(None, map(_RESULT[kind], members)))
            if scores := list(filter(math.isfinite, values)):
                summaries.append(Summary(group, task, metric, scores, kind))
    return summaries


def comparisons_of(summaries: Sequence[Summary]) -> list[Comparison]:
    """Compare each pair of paths that hold several runs."""
    alike = grouped((each for each in summaries if len(each.scores) > 1), lambda each: (each.task, each.kind))
    return [compare(*pair) for members in alike.values() for pair in itertools.combinations(members, 2)]


def compare(first: Summary, second: Summary) -> Comparison:
    return Comparison(
        first, second, *rank_test(*(first.metric.sign * np.array(each.scores) for each in (first, second)))
    )
