"""Runs as text: a table of checkpoints or of curves, and one of the summaries over runs."""

import math
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from rl_eval_callback.cli.ranking import RETURN, Metric
from rl_eval_callback.cli.runs import NEARLY, Run, Scored, grouped
from rl_eval_callback.cli.summaries import BEST, ENOUGH_RUNS, FINAL, HELD_OUT, Comparison, Summary, comparisons_of
from rl_eval_callback.results import EvalResult

Row = dict[str, str]
"""Cells by their heading. The last is a path."""

_MARKS = {"best": "*", "tied": "~", "worse": " "}
_ALWAYS_SHOWN = ("avg_reward", "avg_length", "success_rate", "capped_rate")
_KINDS = {FINAL: "final", BEST: "best", HELD_OUT: "held-out"}
_HOW_TO_HOLD_OUT = "Report the final one, or get a held-out one with `trainer.test`."


def of_checkpoints(runs: Sequence[Run], summaries: Sequence[Summary]) -> Iterator[str]:
    numbers = _task_numbers(runs)
    yield from _checkpoint_table(runs, numbers)
    if len(runs) > 1 or len(runs[0].scores) > 1:
        yield from ("", *_legend(runs))
    yield from _task_key(numbers)
    if summaries:
        yield from ("", "Over runs, of each run's best on the held-out seeds:")
        yield from _over_runs(summaries, numbers, [])
    elif len(runs) > 1 and any(run.held_out for run in runs):
        yield "No path holds several runs of one task. For a summary over runs, give the folder that holds them."


def of_records(runs: Sequence[Run], summaries: Sequence[Summary]) -> Iterator[str]:
    numbers = _task_numbers(runs)
    alike = grouped(runs, lambda run: (run.task, run.metric))
    decimals = {key: decimals_for(run.best.value(run.metric.name) for run in alike[key]) for key in alike}
    yield f"Each run from its first score to its final one, ranked by {_ranked_by(runs)}:"
    is_mixed = len({run.metric for run in runs}) > 1
    names = ({"task": numbers[run.task], "metric": run.metric.label * is_mixed} for run in runs)
    rows = (_curve_row(run, decimals[run.task, run.metric]) for run in runs)
    yield from _aligned([name | row for name, row in zip(names, rows, strict=True)])
    yield from _task_key(numbers)
    if summaries:
        yield from ("", "Over runs:")
        yield from _over_runs(summaries, numbers, list(_cautions(runs, summaries)))


def task_titles(tasks: Collection[str]) -> dict[str, str]:
    """A title for each: the env's name if that tells it from the others, or else all of its words."""
    envs = [match[1] if (match := re.match(r"env='([^']+)'", task)) else task for task in tasks]
    return {task: env if envs.count(env) == 1 else task for task, env in zip(tasks, envs, strict=True)}


def _task_numbers(runs: Sequence[Run]) -> dict[str, str]:
    tasks = list(dict.fromkeys(run.task for run in runs))
    return {task: str(index) if len(tasks) > 1 else "" for index, task in enumerate(tasks, 1)}


def _task_key(numbers: dict[str, str]) -> Iterator[str]:
    if len(numbers) > 1:
        yield "Different tasks are not ranked against each other, or summarized together:"
        yield from (f"  task {index}: {task}" for task, index in numbers.items())


def _curve_row(run: Run, decimals: int) -> Row:
    def shown(result: EvalResult | None) -> str:
        return number(result.metrics.get(run.metric.name) if result else None, run.metric, decimals)

    first, last = run.scores[0], run.scores[-1]
    row = {"scores": str(len(run.scores)), "steps": f"{last.step:,}", "first": shown(first.result)}
    for share in (0.25, 0.5, 0.75):
        reached = bisect_right(run.scores, share * last.step, key=lambda scored: scored.step)
        row[f"{share:.0%}"] = shown(run.scores[reached - 1].result) if reached else ""
    row |= {"final": shown(last.result), "best": shown(run.best.result), "at step": f"{run.best.step:,}"}
    tested = f"{run.held_out.step:,}" if run.held_out else ""
    return row | {"held-out": shown(run.held_out), "of step": tested, "run": run.folder}


def _checkpoint_table(runs: Sequence[Run], numbers: dict[str, str]) -> Iterator[str]:
    ranking = dict.fromkeys(run.metric for run in runs)
    everything = [scored.result.metrics for run in runs for scored in run.scores]
    decimals = {each.name: decimals_for(row.get(each.name, 0) for row in everything) for each in (RETURN, *ranking)}
    rows = []
    for run in runs:
        shown = dict.fromkeys((*ranking, RETURN))
        for scored, verdict in zip(run.scores, run.verdicts(), strict=True):
            row = {"": _MARKS[verdict], "task": numbers[run.task], **_figures(scored, decimals[RETURN.name])}
            held_out = run.held_out.metrics if verdict == "best" and run.held_out else {}
            for metric in (each for each in ranking if each.name not in _ALWAYS_SHOWN):
                row[metric.label] = number(scored.result.metrics.get(metric.name), metric, decimals[metric.name])
            for metric in shown:
                row[f"held-out {metric.label}"] = number(held_out.get(metric.name), metric, decimals[metric.name])
            rows.append(row | {"checkpoint": str(scored.path)})
    aligned = iter(_aligned(rows))
    yield next(aligned)
    for index, run in enumerate(runs):
        if index:
            yield ""
        yield from (next(aligned) for _ in run.scores)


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
    best = "best of its run" if len(runs) > 1 else "best"
    yield f"* {best}, by {_ranked_by(runs)}  ~ cannot be told from the best"
    if not any(run.held_out for run in runs):
        yield "The best of many is optimistic: score it again with --held-out."


def _ranked_by(runs: Sequence[Run]) -> str:
    metrics = dict.fromkeys(run.metric.label if run.metric.sign > 0 else f"lowest {run.metric.label}" for run in runs)
    return " or ".join(metrics)


def _over_runs(summaries: Sequence[Summary], numbers: dict[str, str], cautions: Sequence[str]) -> Iterator[str]:
    """The table of summaries, with cautions and comparisons. The kind of score is named only if there are several."""
    names = _KINDS if len({each.kind for each in summaries}) > 1 else dict.fromkeys(_KINDS, "")
    of_task = grouped(summaries, lambda each: each.task)
    decimals = {task: decimals_for(score for each in of_task[task] for score in each.scores) for task in of_task}
    yield from _aligned([_summary_row(each, numbers[each.task], names, decimals[each.task]) for each in summaries])
    yield from ("", *cautions)
    if any(each.too_few_runs and len(each.scores) > 1 for each in summaries):
        yield f"Fewer than {ENOUGH_RUNS} runs are too few to rely on an interval: they can miss a seed that fails."
    for each in comparisons_of(summaries):
        yield _sentence(each, numbers[each.first.task], names[each.first.kind])


def _summary_row(summary: Summary, task: str, names: Mapping[str, str], decimals: int) -> Row:
    metric = summary.metric
    return {
        "task": task,
        "score": names[summary.kind],
        "metric": metric.label,
        "runs": str(len(summary.scores)),
        "mean": number(summary.mean, metric, decimals),
        "95% interval": " to ".join(filter(None, (number(end, metric, decimals) for end in summary.interval))),
        "IQM": number(summary.iqm, metric, decimals),
        "path": summary.group,
    }


def _cautions(runs: Sequence[Run], summaries: Sequence[Summary]) -> Iterator[str]:
    """What the reader of a summary of recorded scores should know."""
    advice = "Report the final or the held-out one." if any(run.held_out for run in runs) else _HOW_TO_HOLD_OUT
    yield f"A best score is optimistic, since it was partly picked for its luck. {advice}"
    counts = {(each.task, each.group, each.kind): len(each.scores) for each in summaries}
    for (task, group), members in grouped(runs, lambda run: (run.task, run.group)).items():
        ends = [run.scores[-1].step for run in members]
        if min(ends) < NEARLY * max(ends):
            yield f"The runs of {group} ended between steps {min(ends):,} and {max(ends):,}. Each counts as it ended."
        if lost := len(members) - counts.get((task, group, FINAL), 0):
            yield f"{lost} of the runs of {group} ended without a finite score, so its final score flatters it."


def _sentence(comparison: Comparison, task: str, kind: str) -> str:
    first, second = comparison.first.group, comparison.second.group
    if comparison.too_few_runs:
        reading = "There are too few runs to tell that from chance: train at least 4 of each."
    else:
        reading = f"That {'could be' if comparison.verdict == 'tied' else 'is more than'} chance"
        reading += f" (p = {comparison.p_value:.2g})."
    opening, where = f"By the {kind} score, a" if kind else "A", f" on task {task}" if task else ""
    chance = f"with probability {comparison.probability:.2f}"
    return f"{opening} run of {first} beats one of {second}{where} {chance}. {reading}"


def decimals_for(values: Iterable[float]) -> int:
    """The number of decimals that shows four digits of the largest value."""
    return max(1, 3 - math.floor(math.log10(max(map(abs, filter(math.isfinite, values)), default=0) or 1)))


def number(value: float | None, metric: Metric, decimals: int) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:.0%}" if metric.is_rate else f"{value:.{decimals}f}"


def _aligned(rows: Sequence[Row]) -> list[str]:
    """The rows as lines of a table, with the headings first and without empty columns."""
    columns = ([heading, *(row[heading] for row in rows)] for heading in rows[0])
    *figures, paths = (column for column in columns if any(column[1:]))
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in figures]
    return ["  ".join(cells) for cells in zip(*padded, paths, strict=True)]
