"""Episode records, and the metrics made from them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ending = Literal["terminated", "truncated", "capped", "succeeded"]

METRIC_NAMES = frozenset(
    {
        *("avg_reward", "std_reward", "min_reward", "max_reward", "iqm_reward"),
        *("avg_reward_ci_low", "avg_reward_ci_high", "success_rate_ci_low", "success_rate_ci_high"),
        *("avg_length", "success_rate", "success_once", "capped_rate", "num_episodes", "duration_s"),
        *("out_of_bounds_rate", "min_task_reward", "min_task_success_rate"),
    }
)
TASK_METRIC_NAMES = ("avg_reward", "avg_length", "success_rate", "success_once")


@dataclass(slots=True)
class Episode:
    """One scored episode.

    `reward` is the undiscounted return. `success` is the env's word on the last step and `success_once` on any step;
    each is None where the env said nothing. `info` holds this episode's values of the `metrics/*` entries.
    `index` counts within its `task`.
    """

    index: int
    seed: int
    reward: float
    length: int
    ended: Ending
    success: bool | None = None
    info: dict[str, float] = field(default_factory=dict)
    success_once: bool | None = None
    task: str | None = None


@dataclass(frozen=True, repr=False)
class EvalResult:
    """The episodes of one evaluation in order, their metrics, and MP4 films by position in `episodes`.

    The callback adds its counter's `step` when the weights were taken, and the `prefix` that it logs under.
    """

    episodes: tuple[Episode, ...]
    metrics: dict[str, float]
    videos: dict[int, bytes] = field(default_factory=dict)
    step: int | None = None
    prefix: str | None = None
    trajectories: tuple[Any, ...] = field(default=(), compare=False)
    """With `trajectories=True`, one TensorDict of steps for each of the `episodes`."""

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
        tasks = f" of {len(names)} tasks" if len(names := by_task(self.episodes)) > 1 else ""
        return f"{text}, over {count} episode{'s' * (count != 1)}{tasks} in {metrics['duration_s']:.2f} s"

    def __repr__(self) -> str:
        return f"<EvalResult: {self}>"


def is_task_metric(name: str) -> bool:
    return name in TASK_METRIC_NAMES or name.startswith("metrics/")


def is_higher_better(name: str) -> bool:
    """Whether the metric is one of our own scores to maximize. `name` may have a prefix and a task before it."""
    scores = ("avg_reward", "iqm_reward", "success_rate", "success_once", "min_task_reward")
    return name.endswith(scores) and "metrics/" not in name


def by_task(episodes: Sequence[Episode]) -> dict[str | None, list[Episode]]:
    tasks = defaultdict(list)
    for episode in episodes:
        tasks[episode.task].append(episode)
    return tasks


def tasks_from_the_worst(result: EvalResult) -> list[str]:
    names = [name for name in by_task(result.episodes) if name is not None]
    return sorted(names, key=lambda name: [result.metrics.get(f"{name}/{key}", 0) for key in _RANK_A_TASK])


_RANK_A_TASK = ("success_rate", "avg_reward")
