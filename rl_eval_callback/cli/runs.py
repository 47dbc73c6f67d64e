"""Scores, sorted into runs. A run is one curve of a record, or the checkpoints of one folder on one task."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from rl_eval_callback.cli.ranking import RETURN, Metric, is_worse
from rl_eval_callback.errors import EvalError
from rl_eval_callback.results import EvalResult

NEARLY = 0.95
"""The share of the longest run's steps from which a run has not ended early. Runs often end a few steps apart."""

Tell = Callable[[str], None]
"""Says something to the user, beside the results."""


@dataclass(frozen=True, slots=True)
class Scored:
    """One set of weights and its result."""

    path: Path
    """The checkpoint, or the record."""
    step: int
    global_step: int
    task: str
    """The env and all that decides its episodes, in words."""
    monitored: Metric | None
    result: EvalResult

    def value(self, name: str) -> float:
        """The metric with this name; NaN if there is none."""
        return self.result.metrics.get(name, math.nan)


@dataclass
class Run:
    group: str
    """The label of the path on the command line under which it was found."""
    folder: str
    scores: list[Scored]
    """Its scores, sorted by step."""
    metric: Metric
    held_out: EvalResult | None = None
    """The held-out result of the best checkpoint, or of the one that `trainer.test` was given."""

    @property
    def task(self) -> str:
        return self.scores[0].task

    @cached_property
    def best(self) -> Scored:
        """The best score by the run's metric. The return breaks ties, which rates often have."""

        def rank(scored: Scored) -> list[float]:
            values = self.metric.sign * scored.value(self.metric.name), scored.value(RETURN.name)
            return [-math.inf if math.isnan(value) else value for value in values]

        return max(self.scores, key=rank)

    def verdicts(self) -> list[str]:
        def verdict(scored: Scored) -> str:
            return "worse" if is_worse(scored.result, self.best.result, self.metric) else "tied"

        return ["best" if each is self.best else verdict(each) for each in self.scores]


def chosen_prefix(flag: str | None, found: Collection[str]) -> str:
    """The prefix that `--prefix` gives; or else the only one that was found; or else the default."""
    return flag or (next(iter(found)) if len(found) == 1 else "eval")


def labelled(paths: Sequence[str], labels: Sequence[str] | None) -> dict[str, str | None]:
    """Each path with the label that `--labels` gives it."""
    if labels is None:
        return dict.fromkeys(paths)
    if len(labels) != len(paths):
        raise EvalError(
            f"`--labels` has {len(labels)} names for {len(paths)} paths. Give one for each, with commas between them "
            "and double quotes around a name that holds a comma."
        )
    if len(set(labels) - {""}) < len(labels):
        raise EvalError("`--labels` needs a different name for each path, or their runs would be taken together.")
    return dict(zip(paths, labels, strict=True))


def find_checkpoints(paths: Mapping[str, str | None]) -> dict[Path, str]:
    """Each file, with its group: the label, or the folder that was given, or else its own."""
    groups: dict[Path, str] = {}
    for text, label in paths.items():
        if not (path := Path(text)).exists():
            raise EvalError(f"{text} does not exist.")
        found = sorted(path.rglob("*.ckpt")) if path.is_dir() else [path]
        if not found:
            raise EvalError(f"{path} holds no *.ckpt file.")
        for file in found:
            groups.setdefault(file, label or str(path if path.is_dir() else path.parent))
    return groups


def runs_of(
    checkpoints: Sequence[Scored], groups: dict[Path, str], name: str | None, mode: str | None, tell: Tell
) -> list[Run]:
    """Sort scored checkpoints into runs. `name` and `mode` are the flags that choose the metric."""
    runs = []
    for (folder, _), scores in grouped(checkpoints, lambda scored: (scored.path.parent, scored.task)).items():
        scores.sort(key=lambda scored: (scored.step, scored.global_step))
        runs.append(Run(groups[scores[0].path], str(folder), scores, ranking_metric(scores, name, mode, tell)))
    return runs


def ranking_metric(scores: Sequence[Scored], name: str | None, mode: str | None, tell: Tell) -> Metric:
    """The metric that the flags name, or else the monitored one, or else the return."""
    metric = next(filter(None, (scored.monitored for scored in reversed(scores))), RETURN)
    if name not in (None, metric.name):
        metric = Metric(str(name))
    if not any(metric.name in scored.result.metrics for scored in scores):
        tell(f"The monitored {metric.name!r} is not among the scores here, so the return ranks in its place.")
        metric = RETURN
    return Metric(metric.name, mode or metric.mode)


def shared_metric(runs: Sequence[Run]) -> Metric:
    """The metric by which these runs are shown side by side."""
    return runs[0].metric if len({run.metric for run in runs}) == 1 else RETURN


Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
