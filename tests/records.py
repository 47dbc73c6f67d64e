"""Records whose scores are known, written without a Trainer; and real ones, read back."""

import json
from pathlib import Path

import fsspec

from rl_eval_callback.reporting import record
from tests.commands import json_of


def write_fit(folder, scores, fit=None, resumed=(), **fields):
    """`scores` maps each step to a return, or to all the metrics. The fit is named after its folder."""
    earlier = tuple(record.Resumed(*each) for each in resumed)
    usual = {"version": 1, "fit": fit or str(folder), "resumed": earlier, "prefix": "eval", "stage": "fit", "time": 0.0}
    for step, score in scores.items():
        metrics = score if isinstance(score, dict) else {"avg_reward": score}
        line = usual | {"step": step, "global_step": step, "task": "env='A'", "monitored": None, "metrics": metrics}
        record.append(f"{folder}/evaluations.jsonl", record.Line(**line | fields), [])


def lines_in(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with fsspec.open(f"{folder}/evaluations.jsonl", "rt") as file:
        return [json.loads(line, parse_constant=refuse) for line in file]


def records_here():
    return sorted(str(path.parent) for path in Path().rglob("evaluations.jsonl"))


def curves(*arguments, stage="fit", **options):
    """Each run's (step, return), as the report gives them."""
    found = {}
    for line in json_of(*arguments, **options):
        if line.get("stage") == stage:
            found.setdefault(line["run"], []).append((line["step"], line["metrics"]["avg_reward"]))
    return found
