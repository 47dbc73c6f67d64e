"""`rl-eval` without `--module`: report what the records hold. Nothing is played, and torch is not imported."""

import posixpath
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import fsspec

from rl_eval_callback.cli import json_lines, outputs, tables
from rl_eval_callback.cli.fits import Curve, curves_of
from rl_eval_callback.cli.ranking import Metric, lacking
from rl_eval_callback.cli.runs import Run, Tell, chosen_prefix, grouped, labelled, ranking_metric
from rl_eval_callback.cli.summaries import BEST, FINAL, HELD_OUT, summaries_of
from rl_eval_callback.errors import EvalError
from rl_eval_callback.reporting import record


def run(options: Namespace, tell: Tell) -> int:
    paths = labelled(options.paths, options.labels)
    outputs.check(options)
    groups: dict[str, str] = {}
    for path, label in paths.items():
        for url in _records_under(path):
            groups.setdefault(url, label or path.rstrip("/") or path)
    records, failures = read_records(groups, tell)
    prefix = _prefix_to_report(records, options.prefix, tell) if records else "eval"
    name = options.metric and Metric.named(options.metric, prefix).name
    runs = []
    for curve in curves_under(records, prefix, tell):
        metrics = dict.fromkeys(key for scored in curve.scores for key in scored.result.metrics) if name else {}
        if name and name not in metrics:
            failures.append(f"The run in {curve.fit.folder} is left out. {lacking(name, metrics)}")
            continue
        metric = ranking_metric(curve.scores, name, options.mode, tell)
        runs.append(each := Run(groups[curve.fit.record], curve.fit.folder, curve.scores, metric))
        each.held_out = curve.held_out(each.best)
    for failure in failures:
        tell(failure)
    for group in dict.fromkeys(groups.values()):
        if not failures and not any(each.group == group for each in runs):
            tell(f"{group} has no run of its own: no fit there logs {prefix}/*, or a fit elsewhere resumed it.")
    if not runs:
        return 2
    summaries = summaries_of(runs, (FINAL, BEST, HELD_OUT))
    print(*(json_lines.of_records if options.json else tables.of_records)(runs, summaries), sep="\n")
    outputs.save(options, runs, summaries)
    return int(bool(failures))


def find_records(path: str, walked: Sequence[Path] = ()) -> list[str]:
    """The records in this folder and below it, each spelt as the folder is.

    Links are followed, unless they lead back.
    """
    files, root = fsspec.url_to_fs(path)
    found, walked = [], [*walked, Path(root).resolve()]
    for each, details in files.find(root, detail=True).items():
        spelt = posixpath.join(path, posixpath.relpath(each, root))
        if posixpath.basename(each) == record.FILE_NAME:
            found.append(spelt)
        elif details.get("islink") and files.isdir(each):
            target = Path(each).resolve()
            if not any(target.is_relative_to(folder) or folder.is_relative_to(target) for folder in walked):
                found += find_records(spelt, walked)
    return found


def read_records(urls: Iterable[str], tell: Tell) -> tuple[dict[str, list[record.Line]], list[str]]:
    """The lines of each record, and why the others could not be read."""
    records, failures = {}, []
    for url in urls:
        try:
            records[url] = record.read(url, tell)
        except EvalError as error:
            failures.append(str(error))
    return records, failures


def curves_under(records: Mapping[str, Sequence[record.Line]], prefix: str, tell: Tell) -> list[Curve]:
    """The curves of the callback with this prefix."""
    ours = {url: [line for line in lines if line.prefix == prefix] for url, lines in records.items()}
    for of_task in grouped(chain(*ours.values()), lambda line: line.task).values():
        _count_silence_as_failure(of_task)
    return curves_of(ours, tell)


def _count_silence_as_failure(lines: Sequence[record.Line]) -> None:
    """Give a success rate of zero to the lines of a task that have none, if another line has one.

    Many envs report success only when it happens. Leaving out the runs that never met it would flatter a path.
    """
    names = set[str]().union(*(line.metrics for line in lines))
    for name in names:
        if Metric(name).is_rate and "success" in name.rpartition("/")[2]:
            for line in lines:
                line.metrics.setdefault(name, 0.0)


def _records_under(path: str) -> list[str]:
    try:
        files, root = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise EvalError(f"{path} cannot be reached: {error}") from error
    if not files.exists(root):
        raise EvalError(f"{path} does not exist.")
    if path.endswith(".ckpt") and files.isfile(root):
        raise EvalError(f"{path} is a checkpoint. To score it, name its LightningModule with `--module`.")
    if found := [path] if files.isfile(root) else find_records(path):
        return found
    if files.exists(posixpath.join(posixpath.dirname(root), record.FILE_NAME)):
        advice = "The folder above it has one: give that."
    elif any(each.endswith(".ckpt") for each in files.find(root)):
        advice = "To score its checkpoints, name their LightningModule with `--module`."
    else:
        advice = "RLEvalCallback writes it into the `dirpath` of the ModelCheckpoint, or else into the log folder."
    raise EvalError(f"{path} holds no record of evaluations, {record.FILE_NAME}. {advice}")


def _prefix_to_report(records: Mapping[str, Sequence[record.Line]], flag: str | None, tell: Tell) -> str:
    prefixes = list(dict.fromkeys(line.prefix for lines in records.values() for line in lines))
    prefix, names = chosen_prefix(flag, prefixes), ", ".join(map(repr, prefixes))
    if prefix not in prefixes:
        raise EvalError(f"The records hold scores for {names}. Choose one with `--prefix`.")
    if len(prefixes) > 1 and not flag:
        tell(f"The records hold scores for {names}. This is {prefix!r}; choose another with `--prefix`.")
    return prefix
