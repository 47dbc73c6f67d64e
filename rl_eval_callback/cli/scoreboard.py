"""Scored checkpoints as a table, JSON lines or a plot."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl_eval_callback.results import EvalResult
from rl_eval_callback.statistics import mean_interval


@dataclass(frozen=True)
class Scored:
    path: Path
    step: int
    global_step: int
    result: EvalResult


def verdicts(board: Sequence[Scored]) -> list[str]:
    """For each checkpoint, "best", "tied" or "worse". Pairing by seed removes the luck of the start states."""
    best = max(board, key=lambda each: each.result.metrics["avg_reward"])
    returns = {episode.seed: episode.reward for episode in best.result.episodes}

    def verdict(scored: Scored) -> str:
        gaps = [returns[each.seed] - each.reward for each in scored.result.episodes if each.seed in returns]
        interval = mean_interval(np.array(gaps))
        return "tied" if interval is None or interval[0] <= 0 else "worse"

    return ["best" if scored is best else verdict(scored) for scored in board]


def table(board: Sequence[Scored]) -> str:
    largest = max(abs(scored.result.metrics["avg_reward"]) for scored in board)
    decimals = max(1, 3 - math.floor(math.log10(largest or 1)))
    rows = [["", "step", "return", "95% interval", "length", "success", "capped", "checkpoint"]]
    for scored, verdict in zip(board, verdicts(board), strict=True):
        metrics = scored.result.metrics
        interval = [
            f"{metrics[name]:.{decimals}f}" for name in ("avg_reward_ci_low", "avg_reward_ci_high") if name in metrics
        ]
        rows.append(
            [
                {"best": "*", "tied": "~", "worse": " "}[verdict],
                f"{scored.step:,}",
                f"{metrics['avg_reward']:.{decimals}f}",
                " to ".join(interval),
                f"{metrics['avg_length']:.1f}",
                f"{metrics['success_rate']:.0%}" if "success_rate" in metrics else "",
                f"{metrics['capped_rate']:.0%}" if metrics["capped_rate"] else "",
                str(scored.path),
            ]
        )
    *figures, paths = (column for column in zip(*rows, strict=True) if any(column[1:]))
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in figures]
    lines = ["  ".join(cells) for cells in zip(*aligned, paths, strict=True)]
    legend = "* best  ~ cannot be told from the best. The best of many is optimistic: re-score it with --seed."
    return "\n".join([*lines, "", legend] if len(board) > 1 else lines)


def json_lines(board: Sequence[Scored]) -> Iterator[str]:
    for scored, verdict in zip(board, verdicts(board), strict=True):
        episodes: list[dict[str, Any]] = [asdict(episode) for episode in scored.result.episodes]
        for episode in episodes:  # JSON has no NaN.
            episode["info"] = {key: value if math.isfinite(value) else None for key, value in episode["info"].items()}
        line = {"checkpoint": str(scored.path), "step": scored.step, "verdict": verdict}
        yield json.dumps({**line, "metrics": scored.result.metrics, "episodes": episodes})


def plot(board: Sequence[Scored], path: Path) -> None:
    from matplotlib.figure import Figure

    steps = [scored.step for scored in board]
    mean, low, high = (
        [scored.result.metrics.get(f"avg_reward{suffix}", math.nan) for scored in board]
        for suffix in ("", "_ci_low", "_ci_high")
    )
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, mean, marker="o", markersize=3, label="mean return")
    axes.fill_between(steps, low, high, alpha=0.25, linewidth=0, label="95% interval")
    axes.set(xlabel="step", ylabel="return")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
