"""Episode records, and the metrics made from them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Ending = Literal["terminated", "truncated", "capped"]

METRIC_NAMES = frozenset(
    {
        *("avg_reward", "std_reward", "min_reward", "max_reward", "iqm_reward"),
        *("avg_reward_ci_low", "avg_reward_ci_high", "success_rate_ci_low", "success_rate_ci_high"),
        *("avg_length", "success_rate", "success_once", "capped_rate", "num_episodes", "duration_s"),
        "out_of_bounds_rate",
    }
)


@dataclass(slots=True)
class Episode:
    """One scored episode.

    `reward` is the undiscounted return. `success` is the env's word on the last step and `success_once` on any step;
    each is None where the env said nothing. `info` holds this episode's values of the `metrics/*` entries.
    """

    index: int
    seed: int
    reward: float
    length: int
    ended: Ending
    success: bool | None = None
    info: dict[str, float] = field(default_factory=dict)
    success_once: bool | None = None


@dataclass(frozen=True, repr=False)
class EvalResult:
    """The episodes of one evaluation in order, their metrics, and MP4 films by episode index."""

    episodes: tuple[Episode, ...]
    metrics: dict[str, float]
    videos: dict[int, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, episodes: Sequence[Episode], duration_s: float, summed: Sequence[str] = ()) -> Self:
        """`summed` names the info values that are totals, for which no report means zero."""
        metrics = {
            **_reward_metrics(np.array([episode.reward for episode in episodes], dtype=np.float64)),
            "avg_length": sum(episode.length for episode in episodes) / len(episodes),
            **_success_metrics(episodes),
            **_info_metrics(episodes, summed),
            "capped_rate": sum(episode.ended == "capped" for episode in episodes) / len(episodes),
            "num_episodes": float(len(episodes)),
            "duration_s": duration_s,
        }
        return cls(tuple(episodes), metrics)

    @property
    def returns(self) -> NDArray[np.float64]:
        return np.array([episode.reward for episode in self.episodes], dtype=np.float64)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.array([episode.length for episode in self.episodes], dtype=np.int64)

    def __str__(self) -> str:
        metrics = self.metrics
        text = f"return {metrics['avg_reward']:.5g}"
        if "avg_reward_ci_low" in metrics:
            text += f" (95% interval {metrics['avg_reward_ci_low']:.5g} to {metrics['avg_reward_ci_high']:.5g})"
        text += f", length {metrics['avg_length']:.5g}"
        if "success_rate" in metrics:
            text += f", success {metrics['success_rate']:.0%}"
        if metrics["capped_rate"]:
            text += f", {metrics['capped_rate']:.0%} capped"
        count = len(self.episodes)
        return f"{text}, over {count} episode{'s' * (count != 1)} in {metrics['duration_s']:.2f} s"

    def __repr__(self) -> str:
        return f"<EvalResult: {self}>"


def _reward_metrics(returns: NDArray[np.float64]) -> dict[str, float]:
    from rl_eval_callback import statistics  # SciPy is slow to import, and workers only make records.

    metrics = {
        "avg_reward": float(returns.mean()),
        "std_reward": float(returns.std()),
        "min_reward": float(returns.min()),
        "max_reward": float(returns.max()),
        "iqm_reward": statistics.interquartile_mean(returns),
    }
    if interval := statistics.mean_interval(returns):
        metrics["avg_reward_ci_low"], metrics["avg_reward_ci_high"] = interval
    return metrics


def _success_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    from rl_eval_callback import statistics

    if all(episode.success_once is None for episode in episodes):
        return {}
    # Many envs set the key only on success. Leaving the silent episodes out would score those 100%.
    successes = sum(bool(episode.success) for episode in episodes)
    low, high = statistics.rate_interval(successes, len(episodes))
    return {
        "success_rate": successes / len(episodes),
        "success_once": sum(bool(episode.success_once) for episode in episodes) / len(episodes),
        "success_rate_ci_low": low,
        "success_rate_ci_high": high,
    }


def _info_metrics(episodes: Sequence[Episode], summed: Sequence[str]) -> dict[str, float]:
    reported = defaultdict(list)
    for episode in episodes:
        for name, value in episode.info.items():
            if math.isfinite(value):
                reported[name].append(value)
    return {
        f"metrics/{name}": math.fsum(values) / len(episodes if name in summed else values)
        for name, values in sorted(reported.items())
    }
