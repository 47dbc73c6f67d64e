"""Runs as a figure: a panel for each task, and a colour for each path that was given."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_eval_callback.cli.ranking import Metric
from rl_eval_callback.cli.runs import NEARLY, Run, grouped, shared_metric
from rl_eval_callback.cli.summaries import interval_over_runs
from rl_eval_callback.cli.tables import task_titles
from rl_eval_callback.errors import EvalError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_STEPS = 500
"""The most points of a mean curve. Runs that were scored at different steps have more than a figure can show."""
_WIDTH = 6.5
"""The width of a paper's text in inches, so that the figure's type needs no scaling."""
# Names are text, not TeX. Publishers refuse the Type 3 fonts that matplotlib embeds by default.
_STYLE: Any = {"font.size": 9, "text.parse_math": False, "pdf.fonttype": 42, "ps.fonttype": 42}

Values = NDArray[np.float64]


class _Panel(NamedTuple):
    title: str
    metric: Metric
    name: str
    """The name of what is drawn: the metric itself, or one task's part of it."""
    runs: Sequence[Run]


def check_format(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise EvalError(f"`--plot` cannot write a {path.suffix} file. Use .png, .pdf or .svg.")


def save(runs: Sequence[Run], path: Path) -> None:
    from matplotlib import rc_context

    with rc_context(_STYLE):
        figure_of(runs).savefig(path, dpi=200)


def figure_of(runs: Sequence[Run]) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    panels, groups = list(_panels(runs)), grouped(runs, lambda run: run.group)
    shades = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]  # The strong ones first.
    colours = dict(zip(groups, itertools.cycle(shades)))
    columns = len(panels) if len(panels) < 4 else min(math.ceil(len(panels) ** 0.5), 5)
    rows, width = math.ceil(len(panels) / columns), max(_WIDTH, 1.9 * columns)
    labels = {group: _label(group, members) for group, members in groups.items()}
    across = max(1, min(len(labels), int(14 * width / (max(map(len, labels.values())) + 8))))
    height = rows * min(3.2, 0.8 * width / columns + 0.3) + 0.2 * math.ceil(len(labels) / across) + 0.4
    figure = Figure(figsize=(width, height), layout="constrained")
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        members = grouped(panel.runs, lambda run: run.group)
        for group, of_group in members.items():
            if len(of_group) == 1:
                _draw_run(axes, of_group[0], panel, colours[group])
            else:
                _draw_runs(axes, of_group, panel, colours[group], faintness=len(members))
        is_first = index % columns == 0 or panel.metric != panels[index - 1].metric
        axes.set(xlabel="step" * (index + columns >= len(panels)), ylabel=panel.metric.label * is_first)
        axes.set_title(textwrap.fill(panel.title, int(12 * width / columns), max_lines=4), fontsize="medium")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if panel.metric.is_rate:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.5)
    _add_legend(figure, {labels[group]: colour for group, colour in colours.items()}, across, _reading(figure, panels))
    return figure


def _panels(runs: Sequence[Run]) -> Iterator[_Panel]:
    """A panel for each task. A suite has one for its mean, and one for each of its tasks."""
    tasks = grouped(runs, lambda run: run.task)
    for title, of_task in zip(task_titles(tasks).values(), tasks.values(), strict=True):
        metric = shared_metric(of_task)
        names = dict.fromkeys(name for run in of_task for name in run.scores[-1].result.metrics)
        parts = [name.removesuffix("/avg_length") for name in names if name.endswith("/avg_length")]
        parts = [part for part in parts if f"{part}/{metric.name}" in names] if len(parts) > 1 else []
        yield _Panel("All tasks" if parts and len(tasks) == 1 else title, metric, metric.name, of_task)
        yield from (_Panel(part, metric, f"{part}/{metric.name}", of_task) for part in parts)


def _draw_run(axes: "Axes", run: Run, panel: _Panel, colour: Any) -> None:
    axes.plot(*_curve(run, panel.name), color=colour, marker="o", markersize=3 if len(run.scores) < 50 else 0)
    (steps, low), (_, high) = (_curve(run, panel.name + end) for end in ("_ci_low", "_ci_high"))
    if len(steps) == len(high) > 0:
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)


def _draw_runs(axes: "Axes", runs: Sequence[Run], panel: _Panel, colour: Any, faintness: int) -> None:
    """Draw runs with their mean and its band. `faintness` is the number of paths, which fades the single runs."""
    curves = [curve for curve in (_curve(run, panel.name) for run in runs) if len(curve[0])]
    steps = np.unique(np.concatenate([[], *(steps for steps, _ in curves)]))
    if len(steps) > _MOST_STEPS:
        ends = [end for steps, _ in curves for end in (steps[0], steps[-1])]
        steps = np.union1d(np.linspace(steps[0], steps[-1], _MOST_STEPS), ends)
    # A run counts from its first score to its last. Outside of those nothing is made up for it.
    scores = np.array([np.interp(steps, *curve, left=np.nan, right=np.nan) for curve in curves])
    counts = np.isfinite(scores).sum(0)
    has_mean = (counts > 1).sum() > 1
    alpha = min(0.35, 1.5 / (faintness * len(runs)) ** 0.75) if has_mean else 0.8
    for curve in curves:
        size = 0 if has_mean and len(curve[0]) > 1 else 8
        axes.plot(*curve, color=colour, alpha=alpha, linewidth=0.6, marker=".", markersize=size)
    if not has_mean:
        return
    mean, low, high = np.full((3, len(steps)), np.nan)
    for index in np.flatnonzero(counts > 1):
        column = scores[np.isfinite(scores[:, index]), index]
        mean[index], (low[index], high[index]) = column.mean(), interval_over_runs(column.tolist(), panel.metric)
    has_all = counts == len(runs)
    axes.plot(steps[has_all], mean[has_all], color=colour, linewidth=1.8, zorder=3)
    is_partial = (counts > 1) & ~has_all
    if has_all.any():  # Over a few ragged steps at an end, the mean would only jump as one run after another leaves.
        first, last = steps[has_all][[0, -1]]
        is_partial &= (steps > last) & (last < NEARLY * steps[-1]) | (steps < first) & (
            first > (1 - NEARLY) * steps[-1]
        )
    if is_partial.any():
        joined = np.convolve(is_partial, [1, 1, 1])[1:-1] > 0  # With the neighbours, to meet the solid line.
        axes.plot(steps, np.where(joined, mean, np.nan), color=colour, linewidth=1.4, linestyle="--", zorder=3)
    # The band over two or three runs can be wide enough to flatten the curves, so it does not set the scale.
    scale = axes.dataLim.frozen()
    shade = 0.16 if faintness < 5 else 0.1
    axes.fill_between(steps, low, high, where=has_all | is_partial, color=colour, alpha=shade, linewidth=0)
    axes.dataLim.set(scale)


def _curve(run: Run, name: str) -> tuple[Values, Values]:
    """A run's steps and finite scores. Each step counts once, although `last.ckpt` repeats another file's."""
    points = {scored.step: scored.value(name) for scored in run.scores}
    steps, values = np.array(sorted(points.items()), np.float64).T
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def _label(group: str, runs: Sequence[Run]) -> str:
    counts = {len(members) for members in grouped(runs, lambda run: run.task).values()}
    count = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"{group} ({count} run{'s' * (count != '1')})"


def _reading(figure: "Figure", panels: Sequence[_Panel]) -> str:
    """What the lines and the bands mean."""
    counts = [len(runs) for panel in panels for runs in grouped(panel.runs, lambda run: run.group).values()]
    if max(counts) == 1:
        return "Mean and 95% interval over episodes"
    text = "Mean and 95% interval over runs" + " (over episodes for a single run)" * (min(counts) == 1)
    is_dashed = any(line.get_linestyle() == "--" for axes in figure.axes for line in axes.lines)
    return text + "; dashed where only some runs have scores" * is_dashed


def _add_legend(figure: "Figure", colours: dict[str, Any], across: int, title: str) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=colour, linewidth=2) for colour in colours.values()]
    place: Any = "outside lower center"
    legend = figure.legend(
        handles, ["name"] * len(handles), loc=place, ncols=across, frameon=False, title=title, title_fontsize="small"
    )
    for text, label in zip(legend.get_texts(), colours, strict=True):
        text.set_text(label)  # Only now, since matplotlib leaves out a name that starts with an underscore.
