"""Runs as a figure: a panel for each task, and a colour for each path that was given."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_eval_callback.cli.ranking import Metric
from rl_eval_callback.cli.runs import Run, grouped, shared_metric
from rl_eval_callback.cli.summaries import interval_over_runs
from rl_eval_callback.errors import EvalError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def check_format(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise EvalError(f"`--plot` cannot write a {path.suffix} file. Use .png, .pdf or .svg.")


def save(runs: Sequence[Run], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure_of(runs).savefig(path, dpi=120)


def figure_of(runs: Sequence[Run]) -> "Figure":
    from matplotlib.figure import Figure

    tasks = grouped(runs, lambda run: run.task)
    colours = {group: f"C{index}" for index, group in enumerate(grouped(runs, lambda run: run.group))}
    figure = Figure(figsize=(7, 3.2 * len(tasks)), layout="constrained")
    for axes, (task, of_task) in zip(figure.subplots(len(tasks), squeeze=False).flat, tasks.items(), strict=True):
        metric = shared_metric(of_task)
        for group, members in grouped(of_task, lambda run: run.group).items():
            if len(members) == 1:
                _draw_run(axes, members[0], metric, colours[group], f"{group}: mean and 95% interval over episodes")
            else:
                _draw_runs(axes, members, metric, colours[group], str(group))
        axes.set(xlabel="step", ylabel=metric.label)
        if len(tasks) > 1:
            axes.set_title(textwrap.fill(task, 100, max_lines=3), fontsize="small", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    return figure


def _draw_run(axes: "Axes", run: Run, metric: Metric, colour: str, label: str) -> None:
    (steps, mean), (_, low), (_, high) = (_curve(run, metric.name + end) for end in ("", "_ci_low", "_ci_high"))
    has_band = not np.isnan(low).all()
    axes.plot(steps, mean, color=colour, marker="o", markersize=3, label=label if has_band else str(run.group))
    axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)


def _draw_runs(axes: "Axes", runs: Sequence[Run], metric: Metric, colour: str, group: str) -> None:
    curves = [_curve(run, metric.name) for run in runs]
    lines = [axes.plot(*curve, color=colour, alpha=0.5, linewidth=0.7, marker=".", markersize=2)[0] for curve in curves]
    # Runs may save at different steps. The band spans only those that every run has reached, so none drops out of it.
    first, last = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)
    shared = sorted({step for steps, _ in curves for step in steps if first <= step <= last})
    if len(shared) < 2:
        lines[0].set(label=f"{group}: {len(runs)} runs")
        for line in lines:
            line.set(markersize=8)
        return
    scores = np.array([np.interp(shared, *curve) for curve in curves])
    low, high = zip(*(interval_over_runs(column, metric) for column in scores.T), strict=True)
    label = f"{group}: mean and 95% interval over {len(runs)} runs"
    axes.plot(shared, scores.mean(0), color=colour, linewidth=2, label=label)
    # The band over two or three runs can be wide enough to flatten the curves, so it does not set the scale.
    scale = axes.dataLim.frozen()
    axes.fill_between(shared, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.dataLim.set(scale)


def _curve(run: Run, name: str) -> tuple[list[int], list[float]]:
    """One point for each step, although `last.ckpt` repeats another file's."""
    points = {scored.step: scored.result.metrics.get(name, math.nan) for scored in run.checkpoints}
    return list(points), list(points.values())
