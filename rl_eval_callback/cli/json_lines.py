"""Runs as JSON: a line for each checkpoint, then one for each summary and each comparison."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rl_eval_callback.cli.runs import Run
from rl_eval_callback.cli.summaries import Comparison, Summary, comparisons_of, summaries_of
from rl_eval_callback.results import Episode


def lines(runs: Sequence[Run]) -> Iterator[str]:
    summaries = list(summaries_of(runs))
    for run in runs:
        yield from map(json.dumps, _checkpoints(run))
    yield from (json.dumps(_summary(each)) for each in summaries)
    yield from (json.dumps(_comparison(each)) for each in comparisons_of(summaries))


def _checkpoints(run: Run) -> Iterator[dict[str, Any]]:
    for scored, verdict in zip(run.checkpoints, run.verdicts(), strict=True):
        line: dict[str, Any] = {"checkpoint": str(scored.path), "step": scored.step, "verdict": verdict}
        line |= {"run": str(run.folder), "task": run.task, "metric": run.metric.name, "metrics": scored.result.metrics}
        if verdict == "best" and run.held_out is not None:
            line["held_out"] = run.held_out.metrics
        yield line | {"episodes": list(map(_episode, scored.result.episodes))}


def _episode(episode: Episode) -> dict[str, Any]:
    info = {key: value if math.isfinite(value) else None for key, value in episode.info.items()}  # JSON has no NaN.
    return asdict(episode) | {"info": info}


def _summary(summary: Summary) -> dict[str, Any]:
    return {
        "group": summary.group,
        "task": summary.task,
        "metric": summary.metric.name,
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
        "probability_of_improvement": comparison.probability,
        "p_value": comparison.p_value,
        "verdict": comparison.verdict,
        "too_few_runs": comparison.too_few_runs,
    }
