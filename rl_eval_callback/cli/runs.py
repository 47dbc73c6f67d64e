"""Checkpoints, sorted into runs. A run is the checkpoints of one folder that were scored on one task."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rl_eval_callback.cli.ranking import RETURN, Metric, is_worse
from rl_eval_callback.errors import EvalError
from rl_eval_callback.results import EvalResult


@dataclass(frozen=True)
class Scored:
    """One checkpoint and its result."""

    path: Path
    step: int
    global_step: int
    task: str
    """The env and all that decides its episodes, in words."""
    monitored: Metric | None
    result: EvalResult


@dataclass
class Run:
    group: Path
    """The path on the command line under which it was found."""
    checkpoints: list[Scored]
    """By step."""
    metric: Metric
    held_out: EvalResult | None = None
    """Of the best checkpoint."""

    @property
    def folder(self) -> Path:
        return self.checkpoints[0].path.parent

    @property
    def task(self) -> str:
        return self.checkpoints[0].task

    @property
    def best(self) -> Scored:
        """The return breaks ties, which rates often have."""

        def rank(scored: Scored) -> tuple[float, float]:
            return self.metric.sign * scored.result.metrics[self.metric.name], scored.result.metrics[RETURN.name]

        return max(self.checkpoints, key=rank)

    def verdicts(self) -> list[str]:
        best = self.best

        def verdict(scored: Scored) -> str:
            return "worse" if is_worse(scored.result, best.result, self.metric) else "tied"

        return ["best" if each is best else verdict(each) for each in self.checkpoints]


def find_checkpoints(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each file, with its group: the folder that was given, or else its own."""
    groups: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise EvalError(f"{path} does not exist.")
        found = sorted(path.rglob("*.ckpt")) if path.is_dir() else [path]
        if not found:
            raise EvalError(f"{path} holds no *.ckpt file.")
        for file in found:
            groups.setdefault(file, path if path.is_dir() else path.parent)
    return groups


def runs_of(
    board: Sequence[Scored], groups: dict[Path, Path], name: str | None, mode: str | None, tell: Callable[[str], None]
) -> list[Run]:
    """`name` and `mode` are the flags that choose the metric."""
    runs = []
    for checkpoints in grouped(board, lambda scored: (scored.path.parent, scored.task)).values():
        checkpoints.sort(key=lambda scored: (scored.step, scored.global_step))
        metric = next(filter(None, (scored.monitored for scored in reversed(checkpoints))), RETURN)
        if name not in (None, metric.name):
            metric = Metric(str(name))
        if not all(metric.name in scored.result.metrics for scored in checkpoints):
            tell(f"The monitored {metric.name!r} is not among the scores here, so the return ranks in its place.")
            metric = RETURN
        runs.append(Run(groups[checkpoints[0].path], checkpoints, Metric(metric.name, mode or metric.mode)))
    return runs


def shared_metric(runs: Sequence[Run]) -> Metric:
    """The one by which these runs are shown side by side."""
    return runs[0].metric if len({run.metric for run in runs}) == 1 else RETURN


Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
