"""Runs as text: a table of checkpoints, and one of the summaries over runs."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rl_eval_callback.cli.ranking import RETURN, Metric
from rl_eval_callback.cli.runs import Run, Scored
from rl_eval_callback.cli.summaries import ENOUGH_RUNS, Comparison, Summary, comparisons_of, summaries_of

Row = dict[str, str]
"""Cells by their heading. The last is a path."""

_MARKS = {"best": "*", "tied": "~", "worse": " "}
_ALWAYS_SHOWN = ("avg_reward", "avg_length", "success_rate", "capped_rate")


def lines(runs: Sequence[Run]) -> Iterator[str]:
    tasks = list(dict.fromkeys(run.task for run in runs))
    numbers = {task: str(number) if len(tasks) > 1 else "" for number, task in enumerate(tasks, 1)}
    yield from _checkpoint_table(runs, numbers)
    if len(runs) > 1 or len(runs[0].checkpoints) > 1:
        yield from ("", *_legend(runs))
    if len(tasks) > 1:
        yield "Different tasks are not ranked against each other, or summarized together:"
        yield from (f"  task {number}: {task}" for task, number in numbers.items())
    if summaries := list(summaries_of(runs)):
        yield from ("", "Over runs, of each run's best on the held-out seeds:")
        yield from _aligned([_summary_row(each, numbers[each.task]) for each in summaries])
        yield from _cautions(summaries)
        yield from (_sentence(each, numbers[each.first.task]) for each in comparisons_of(summaries))
    elif len(runs) > 1 and any(run.held_out for run in runs):
        yield "No path holds several runs of one task. For a summary over runs, give the folder that holds them."


def _checkpoint_table(runs: Sequence[Run], numbers: dict[str, str]) -> Iterator[str]:
    ranking = dict.fromkeys(run.metric for run in runs)
    everything = [scored.result.metrics for run in runs for scored in run.checkpoints]
    decimals = {each.name: _decimals(row.get(each.name, 0) for row in everything) for each in (RETURN, *ranking)}
    rows = []
    for run in runs:
        shown = dict.fromkeys((*ranking, RETURN))
        for scored, verdict in zip(run.checkpoints, run.verdicts(), strict=True):
            row = {"": _MARKS[verdict], "task": numbers[run.task], **_figures(scored, decimals[RETURN.name])}
            held_out = run.held_out.metrics if verdict == "best" and run.held_out else {}
            for metric in (each for each in ranking if each.name not in _ALWAYS_SHOWN):
                row[metric.label] = _number(scored.result.metrics.get(metric.name), metric, decimals[metric.name])
            for metric in shown:
                row[f"held-out {metric.label}"] = _number(held_out.get(metric.name), metric, decimals[metric.name])
            rows.append(row | {"checkpoint": str(scored.path)})
    aligned = iter(_aligned(rows))
    yield next(aligned)
    for index, run in enumerate(runs):
        if index:
            yield ""
        yield from (next(aligned) for _ in run.checkpoints)


def _figures(scored: Scored, decimals: int) -> Row:
    metrics = scored.result.metrics
    interval = (metrics[name] for name in ("avg_reward_ci_low", "avg_reward_ci_high") if name in metrics)
    return {
        "step": f"{scored.step:,}",
        "return": f"{metrics['avg_reward']:.{decimals}f}",
        "95% interval": " to ".join(f"{end:.{decimals}f}" for end in interval),
        "length": f"{metrics['avg_length']:.1f}",
        "success": f"{metrics['success_rate']:.0%}" if "success_rate" in metrics else "",
        "capped": f"{metrics['capped_rate']:.0%}" if metrics["capped_rate"] else "",
    }


def _legend(runs: Sequence[Run]) -> Iterator[str]:
    metrics = dict.fromkeys(run.metric.label if run.metric.sign > 0 else f"lowest {run.metric.label}" for run in runs)
    best = "best of its run" if len(runs) > 1 else "best"
    yield f"* {best}, by {' or '.join(metrics)}  ~ cannot be told from the best"
    if not any(run.held_out for run in runs):
        yield "The best of many is optimistic: score it again with --held-out."


def _summary_row(summary: Summary, task: str) -> Row:
    metric, decimals = summary.metric, _decimals(summary.scores)
    return {
        "task": task,
        "metric": metric.label,
        "runs": str(len(summary.scores)),
        "mean": _number(summary.mean, metric, decimals),
        "95% interval": " to ".join(_number(end, metric, decimals) for end in summary.interval),
        "IQM": _number(summary.iqm, metric, decimals),
        "path": summary.group,
    }


def _cautions(summaries: Sequence[Summary]) -> Iterator[str]:
    yield ""
    if any(each.too_few_runs for each in summaries):
        yield f"Fewer than {ENOUGH_RUNS} runs are too few to rely on an interval: they can miss a seed that fails."


def _sentence(comparison: Comparison, task: str) -> str:
    first, second = comparison.first.group, comparison.second.group
    if comparison.too_few_runs:
        reading = "There are too few runs to tell that from chance: train at least 4 of each."
    else:
        reading = f"That {'could be' if comparison.verdict == 'tied' else 'is more than'} chance"
        reading += f" (p = {comparison.p_value:.2g})."
    where = f" on task {task}" if task else ""
    return f"A run of {first} beats one of {second}{where} with probability {comparison.probability:.2f}. {reading}"


def _decimals(values: Iterable[float]) -> int:
    return max(1, 3 - math.floor(math.log10(max(map(abs, values)) or 1)))


def _number(value: float | None, metric: Metric, decimals: int) -> str:
    if value is None:
        return ""
    return f"{value:.0%}" if metric.is_rate else f"{value:.{decimals}f}"


def _aligned(rows: Sequence[Row]) -> list[str]:
    """With the headings first, and without empty columns."""
    columns = ([heading, *(row[heading] for row in rows)] for heading in rows[0])
    *figures, paths = (column for column in columns if any(column[1:]))
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in figures]
    return ["  ".join(cells) for cells in zip(*padded, paths, strict=True)]
