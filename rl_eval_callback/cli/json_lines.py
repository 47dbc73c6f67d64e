"""Runs as JSON: a line for each checkpoint or evaluation, then one for each summary and each comparison."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rl_eval_callback.cli.runs import Run
from rl_eval_callback.cli.summaries import Comparison, Summary, comparisons_of


def of_checkpoints(runs: Sequence[Run], summaries: Sequence[Summary]) -> Iterator[str]:
    return _lines((line for run in runs for line in _checkpoints(run)), summaries)


def of_records(runs: Sequence[Run], summaries: Sequence[Summary]) -> Iterator[str]:
    return _lines((line for run in runs for line in _evaluations(run)), summaries)


def _lines(scores: Iterable[dict[str, Any]], summaries: Sequence[Summary]) -> Iterator[str]:
    for lines in (scores, map(_summary, summaries), map(_comparison, comparisons_of(summaries))):
        yield from (json.dumps(_finite(line)) for line in lines)


def _finite(value: Any) -> Any:
    """The value with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return list(map(_finite, value)) if isinstance(value, list) else value


def _checkpoints(run: Run) -> Iterator[dict[str, Any]]:
    for scored, verdict in zip(run.scores, run.verdicts(), strict=True):
        line: dict[str, Any] = {"checkpoint": str(scored.path), "step": scored.step, "verdict": verdict}
        line |= {"run": run.folder, "task": run.task, "metric": run.metric.name, "metrics": scored.result.metrics}
        if verdict == "best" and run.held_out is not None:
            line["held_out"] = run.held_out.metrics
        yield line | {"episodes": list(map(asdict, scored.result.episodes))}


def _evaluations(run: Run) -> Iterator[dict[str, Any]]:
    shared = {"run": run.folder, "path": run.group, "task": run.task, "metric": run.metric.name}
    for scored in run.scores:
        yield shared | {"stage": "fit", "step": scored.step, "metrics": scored.result.metrics}
    if run.held_out is not None:
        yield shared | {"stage": "test", "step": run.held_out.step, "metrics": run.held_out.metrics}


def _summary(summary: Summary) -> dict[str, Any]:
    return {
        "group": summary.group,
        "task": summary.task,
        "metric": summary.metric.name,
        "score": summary.kind,
        "runs": len(summary.scores),
        "mean": summary.mean,
        "iqm": summary.iqm,
        "ci_low": summary.interval[0],
        "ci_high": summary.interval[1],
        "too_few_runs": summary.too_few_runs,
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "first": comparison.first.group,
        "second": comparison.second.group,
        "task": comparison.first.task,
        "metric": comparison.first.metric.name,
        "score": comparison.first.kind,
        "probability_of_improvement": comparison.probability,
        "p_value": comparison.p_value,
        "verdict": comparison.verdict,
        "too_few_runs": comparison.too_few_runs,
    }
