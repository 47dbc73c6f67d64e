"""The files of `--plot` and `--table`. Their names are checked before any work is done."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from rl_eval_callback.cli import plots, table_files
from rl_eval_callback.cli.runs import Run
from rl_eval_callback.cli.summaries import Summary
from rl_eval_callback.errors import EvalError, quote


def check(options: Namespace) -> None:
    if options.plot:
        if find_spec("matplotlib") is None:
            raise EvalError("`--plot` needs matplotlib. Install this package's `[plot]` extra.")
        plots.check_format(options.plot)
    if options.table:
        table_files.check_format(options.table)


def save(options: Namespace, curves: Sequence[Run], summaries: Sequence[Summary]) -> None:
    if options.table:
        with _writing(options.table):
            table_files.save(summaries, options.table)
    if options.plot:
        with _writing(options.plot):
            plots.save(curves, options.plot)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise EvalError(f"{path} could not be written. ({quote(error)})") from error
