"""Which metric ranks checkpoints, and whether one score can be told from another."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rl_eval_callback.errors import EvalError, did_you_mean
from rl_eval_callback.results import METRIC_NAMES, TASK_METRIC_NAMES, Episode, EvalResult, is_higher_better
from rl_eval_callback.rollout.metrics import summarize
from rl_eval_callback.support import statistics

_MONITOR = re.compile(r"\w+\{'monitor': '(?P<name>[^']*)', 'mode': '(?P<mode>\w+)', 'every_n_train_steps'")
"""The start of a `ModelCheckpoint`'s state key."""
_OF_AN_EPISODE: dict[str, Callable[[Episode], float]] = {
    "avg_reward": lambda episode: episode.reward,
    "avg_length": lambda episode: episode.length,
    "success_rate": lambda episode: bool(episode.success),
    "success_once": lambda episode: bool(episode.success_once),
    "capped_rate": lambda episode: episode.ended == "capped",
}
_RESAMPLES = 200

Pair = tuple[Episode, Episode]


@dataclass(frozen=True)
class Metric:
    name: str
    mode: str = "max"

    @classmethod
    def named(cls, name: str, prefix: str) -> Self:
        """The metric with this name, with or without the prefix that it is logged under."""
        name = name.removeprefix(f"{prefix}/")
        if not _is_ours(name):
            hint = did_you_mean(name, METRIC_NAMES) or " Try 'avg_reward', 'success_rate' or '<task>/success_rate'."
            raise EvalError(f"There is no metric {name!r}.{hint}")
        return cls(name)

    @classmethod
    def monitored(cls, name: str, mode: str) -> Self:
        """A `ModelCheckpoint`'s metric. Its default mode is "min", so returns and successes are maximized anyway."""
        return cls(name, "max" if is_higher_better(name) else mode)

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    @property
    def label(self) -> str:
        return "return" if self.name == "avg_reward" else self.name

    @property
    def is_rate(self) -> bool:
        return "metrics/" not in self.name and self.name.endswith(("_rate", "success_once"))


RETURN = Metric("avg_reward")


def monitored(checkpoint: Mapping[str, Any], prefix: str) -> Metric | None:
    """What the first `ModelCheckpoint` that watched one of our metrics ranked by."""
    for match in filter(None, (_MONITOR.match(str(key)) for key in checkpoint.get("callbacks", ()))):
        name = match["name"].removeprefix(f"{prefix}/")
        if name != match["name"] and _is_ours(name):
            return Metric.monitored(name, match["mode"])
    return None


def lacking(name: str, metrics: Collection[str]) -> str:
    """What to say of scores that have these metrics, and not the one that `--metric` names."""
    hint = did_you_mean(name, metrics, 0.8) or f" It has {', '.join(metrics)}."
    return f"Its scores have no {name!r} for `--metric` to rank by.{hint}"


def is_worse(result: EvalResult, best: EvalResult, metric: Metric) -> bool:
    """Whether the interval of the difference excludes zero. Pairing by task and seed removes the luck of the starts."""
    theirs = {(each.task, each.seed): each for each in best.episodes}
    pairs = [(theirs[each.task, each.seed], each) for each in result.episodes if (each.task, each.seed) in theirs]
    gaps = _gaps(pairs, metric.name)
    interval = statistics.mean_interval(statistics.cluster_scores(gaps)) if gaps else _resampled(pairs, metric.name)
    return interval is not None and min(metric.sign * end for end in interval) > 0


def _gaps(pairs: Sequence[Pair], name: str) -> list[Any]:
    """For each task, the differences episode by episode. Empty if the metric is not a mean over episodes."""
    gaps: dict[str | None, list[float]] = {}
    for one, other in pairs:
        if np.isfinite(gap := _value(one, name) - _value(other, name)):
            gaps.setdefault(one.task, []).append(gap)
    return [np.array(task) for task in gaps.values()]


def _value(episode: Episode, name: str) -> float:
    name = name.removeprefix(f"{episode.task}/")
    if name.startswith("metrics/"):
        return episode.info.get(name.removeprefix("metrics/"), np.nan)
    return float(_OF_AN_EPISODE[name](episode)) if name in _OF_AN_EPISODE else np.nan


def _resampled(pairs: Sequence[Pair], name: str) -> tuple[float, float] | None:
    """The interval of the difference by a bootstrap over seeds, for metrics such as `iqm_reward`."""
    from scipy import stats

    by_seed: dict[int, list[Pair]] = {}
    for pair in pairs:
        by_seed.setdefault(pair[0].seed, []).append(pair)

    def gap(seeds: Sequence[int]) -> float:
        one, other = (summarize([pair[side] for seed in seeds for pair in by_seed[seed]]) for side in (0, 1))
        return one.get(name, 0.0) - other.get(name, 0.0)

    if len(by_seed) < 2:
        return None
    found = stats.bootstrap([list(by_seed)], gap, n_resamples=_RESAMPLES, method="percentile", random_state=0)
    return found.confidence_interval.low, found.confidence_interval.high


def _is_ours(name: str) -> bool:
    return name in METRIC_NAMES or name.rpartition("/")[2] in TASK_METRIC_NAMES or "metrics/" in name
