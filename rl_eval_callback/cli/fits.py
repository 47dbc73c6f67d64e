"""From the lines of records to curves: which fits count, and what each inherits from those that it resumed."""

import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rl_eval_callback.cli.ranking import Metric
from rl_eval_callback.cli.runs import Scored, Tell
from rl_eval_callback.reporting.record import Line
from rl_eval_callback.results import EvalResult


@dataclass
class Fit:
    """What the records hold of one call of `trainer.fit`."""

    record: str
    lines: list[Line] = field(default_factory=list)
    """The lines that were written during training, in their order."""

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.record) or "."

    @property
    def lineage(self) -> list[tuple[str | None, float]]:
        """The fits that it resumed and then itself, each with the last of its steps that led here."""
        return [*((each.fit, each.step) for each in self.lines[0].resumed), (self.lines[0].fit, math.inf)]


@dataclass
class Curve:
    """A fit with all that led to it."""

    fit: Fit
    scores: list[Scored] = field(default_factory=list)
    tests: list[tuple[Scored, bool]] = field(default_factory=list)
    """The held-out scores, oldest first, each with whether it was made since this fit began."""

    def held_out(self, best: Scored) -> EvalResult | None:
        """The latest test of the best weights, or else the latest.

        A test from before the resume is none of this run's unless it is of the best. It may be that of a
        pretrained checkpoint, which several seeds share.
        """
        tests = [test for test, _ in self.tests if test.step == best.step] or [
            test for test, is_recent in self.tests if is_recent
        ]
        return tests[-1].result if tests else None


def curves_of(records: Mapping[str, Sequence[Line]], tell: Tell) -> list[Curve]:
    """A curve for the latest fit of each record, unless another fit resumed it. The lines are of one prefix."""
    fits: dict[str | None, Fit] = {}
    tests: dict[str | None, list[Line]] = {}
    for record, lines in records.items():
        for line in lines:
            if line.stage == "fit":
                fits.setdefault(line.fit, Fit(record)).lines.append(line)
            elif line.stage == "test":
                tests.setdefault(line.fit, []).append(line)
    resumed = {earlier for fit in fits.values() for earlier, _ in fit.lineage[:-1]}
    counted = {}
    for record, lines in records.items():
        if here := list(dict.fromkeys(line.fit for line in lines if line.stage == "fit")):
            _tell_what_is_left_out(record, here, fits[here[-1]], resumed, tell)
            if here[-1] not in resumed:
                counted[here[-1]] = fits[here[-1]]
    if strays := sum(len(tests[name]) for name in tests.keys() - fits.keys() - resumed):
        tell(
            f"{strays} of the held-out scores belong to no fit that is recorded here, and are left out. Give the "
            "folder that holds their runs too, and give `trainer.test` a `ckpt_path`."
        )
    return [_curve(fit, fits, tests, tell) for fit in counted.values()]


def _tell_what_is_left_out(
    record: str, here: Sequence[str | None], latest: Fit, resumed: set[str | None], tell: Tell
) -> None:
    if others := [name for name in here[:-1] if name not in resumed]:
        tell(
            f"{record} holds {len(others) + 1} separate fits, and only the latest counts. Give each run its own folder."
        )
    if latest.record != record:
        tell(f"{record} holds the same fit as {latest.record}, so that run counts once.")


def _curve(fit: Fit, fits: Mapping[str | None, Fit], tests: Mapping[str | None, list[Line]], tell: Tell) -> Curve:
    task, path, began = fit.lines[-1].task, Path(fit.record), fit.lines[0].time
    points: dict[tuple[int, int], Scored] = {}
    tested: list[tuple[Line, int]] = []
    for name, lines, last_step, offset in _stretches(fit, fits, tell):
        of_its_weights = [line for line in tests.get(name, ()) if line.step <= last_step]
        if any(line.task != task for line in (*lines, *of_its_weights)):
            tell(f"Scores on another task than its latest are left out of the run in {fit.folder}.")
        # The same weights are scored again if training turns out to clip, or if a resume owes their score.
        points |= {
            (line.step + offset, line.global_step): _scored(line, path, offset) for line in lines if line.task == task
        }
        tested += [(line, offset) for line in of_its_weights if line.task == task]
    tested.sort(key=lambda each: each[0].time)
    held_out = [(_scored(line, path, offset), line.fit == name or line.time > began) for line, offset in tested]
    return Curve(fit, sorted(points.values(), key=lambda scored: (scored.global_step, scored.step)), held_out)


def _stretches(
    fit: Fit, fits: Mapping[str | None, Fit], tell: Tell
) -> Iterator[tuple[str | None, list[Line], float, int]]:
    """For each fit of the lineage: its id, its lines that led here, their last step, and what to add to steps."""
    if fit.lines[0].resumed and not any(name in fits for name, _ in fit.lineage[:-1]):
        tell(
            f"The run in {fit.folder} resumed a fit whose record is not under these paths, so its curve starts at "
            "the resume. Give a folder that holds both."
        )
    offset, resumed_at, latest = 0, 0.0, None
    for name, last_step in fit.lineage:
        lines = [line for line in fits[name].lines if line.step <= last_step] if name in fits else []
        if lines and latest and lines[0].global_step > latest.global_step and lines[0].step <= latest.step:
            offset += int(resumed_at)
            tell(f"The step counter of the run in {fit.folder} started again at a resume. Its steps are added up.")
        yield name, lines, last_step, offset
        resumed_at, latest = last_step, lines[-1] if lines else latest


def _scored(line: Line, path: Path, offset: int) -> Scored:
    metrics: dict[str, float] = line.metrics  # type: ignore[assignment]
    if None in line.metrics.values():
        metrics = {name: math.nan if value is None else value for name, value in line.metrics.items()}
    monitored = Metric.monitored(line.monitored.metric, line.monitored.mode) if line.monitored else None
    step = line.step + offset
    return Scored(path, step, line.global_step, line.task, monitored, EvalResult((), metrics, step=step))
