"""From episode records to metrics. In a suite, each task weighs the same, however many episodes it has."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rl_eval_callback.results import Episode, by_task, is_task_metric
from rl_eval_callback.support import statistics

Tasks = Sequence[Sequence[Episode]]


def summarize(episodes: Sequence[Episode], summed: Sequence[str] = ()) -> dict[str, float]:
    """The metrics of these episodes. `summed` names the info values that are totals, which are 0 if unreported."""
    tasks = by_task(episodes)
    # Many envs set the key only on success. Leaving the silent episodes out would score those 100%.
    has_success = any(episode.success_once is not None for episode in episodes)
    reported = {name for episode in episodes for name, value in episode.info.items() if math.isfinite(value)}
    means = {name: _means(task, has_success, reported.intersection(summed)) for name, task in tasks.items()}
    metrics = {}
    for key in dict.fromkeys(key for task in means.values() for key in task):
        values = [task[key] for task in means.values() if key in task]
        metrics[key] = math.fsum(values) / len(values)
    metrics |= _spread(list(tasks.values()), metrics["avg_reward"])
    if has_success:
        metrics["success_rate_ci_low"], metrics["success_rate_ci_high"] = _success_interval(list(tasks.values()))
    metrics["num_episodes"] = float(len(episodes))
    if None in tasks:
        return metrics
    metrics["min_task_reward"] = min(task["avg_reward"] for task in means.values())
    if has_success:
        metrics["min_task_success_rate"] = min(task["success_rate"] for task in means.values())
    for name, task in means.items():
        metrics |= {f"{name}/{key}": value for key, value in task.items() if is_task_metric(key)}
    return metrics


def _means(episodes: Sequence[Episode], has_success: bool, totals: set[str]) -> dict[str, float]:
    count = len(episodes)
    means = {
        "avg_reward": float(np.mean([episode.reward for episode in episodes])),
        "avg_length": sum(episode.length for episode in episodes) / count,
        "capped_rate": sum(episode.ended == "capped" for episode in episodes) / count,
    }
    if has_success:
        means["success_rate"] = sum(bool(episode.success) for episode in episodes) / count
        means["success_once"] = sum(bool(episode.success_once) for episode in episodes) / count
    reported: dict[str, list[float]] = defaultdict(list, {name: [] for name in totals})
    for episode in episodes:
        for name, value in episode.info.items():
            if math.isfinite(value):
                reported[name].append(value)
    for name, values in sorted(reported.items()):
        means[f"metrics/{name}"] = math.fsum(values) / (count if name in totals else len(values))
    return means


def _spread(tasks: Tasks, mean: float) -> dict[str, float]:
    returns = [np.array([episode.reward for episode in task], np.float64) for task in tasks]
    pooled = np.concatenate(returns)
    if len(set(map(len, tasks))) == 1:
        deviation, middle = float(pooled.std()), statistics.interquartile_mean(pooled)
    else:
        weights = np.concatenate([np.full(len(task), 1 / len(task) / len(tasks)) for task in tasks])
        deviation = math.sqrt(np.average((pooled - mean) ** 2, weights=weights))
        middle = statistics.weighted_interquartile_mean(pooled, weights)
    metrics = {
        "std_reward": deviation,
        "min_reward": float(pooled.min()),
        "max_reward": float(pooled.max()),
        "iqm_reward": middle,
    }
    if interval := statistics.mean_interval(pooled if len(tasks) == 1 else statistics.cluster_scores(returns)):
        metrics["avg_reward_ci_low"], metrics["avg_reward_ci_high"] = interval
    return metrics


def _success_interval(tasks: Tasks) -> tuple[float, float]:
    successes = [np.array([bool(episode.success) for episode in task], np.float64) for task in tasks]
    if len(tasks) > 1:
        return statistics.clustered_rate_interval(successes)
    return statistics.rate_interval(float(successes[0].sum()), len(successes[0]))
