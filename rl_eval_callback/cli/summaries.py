"""Held-out scores over runs. Each run counts once, however many episodes it played."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rl_eval_callback.cli.ranking import Metric
from rl_eval_callback.cli.runs import Run, grouped, shared_metric
from rl_eval_callback.support.statistics import CONFIDENCE, interquartile_mean, mean_interval

ENOUGH_RUNS = 5


@dataclass(frozen=True)
class Summary:
    """Of the runs under one path, on one task."""

    group: str
    task: str
    metric: Metric
    scores: list[float]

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
    """That a run of the first is better than a run of the second. A tie counts half."""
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
    """Of the mean of two or more runs. A bootstrap would be far too narrow for so few."""
    interval = mean_interval(np.array(scores))
    assert interval is not None
    return (max(interval[0], 0.0), min(interval[1], 1.0)) if metric.is_rate else interval


def summaries_of(runs: Sequence[Run]) -> Iterator[Summary]:
    """For each task and each path that holds several runs of it."""
    for task, of_task in grouped(runs, lambda run: run.task).items():
        metric = shared_metric(of_task)
        for group, members in grouped(of_task, lambda run: run.group).items():
            held_out = [run.held_out.metrics for run in members if run.held_out is not None]
            if len(scores := [each[metric.name] for each in held_out if metric.name in each]) > 1:
                yield Summary(str(group), task, metric, scores)


def comparisons_of(summaries: Sequence[Summary]) -> list[Comparison]:
    return [compare(one, other) for one, other in itertools.combinations(summaries, 2) if one.task == other.task]


def compare(first: Summary, second: Summary) -> Comparison:
    from scipy import stats

    samples = [first.metric.sign * np.array(each.scores) for each in (first, second)]
    # By permutation, since the usual approximation overstates the evidence of a few runs with tied scores.
    test = stats.mannwhitneyu(*samples, method=stats.PermutationMethod(random_state=0))
    return Comparison(first, second, float(test.statistic) / math.prod(map(len, samples)), float(test.pvalue))
