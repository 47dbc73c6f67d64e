"""The `rl-eval` command. Only its arguments are here, so that `--help` does not wait for torch."""

import argparse
import csv
import json
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rl_eval_callback.errors import EvalError
from rl_eval_callback.settings.table import TABLE

DESCRIPTION = """\
Report the evaluations that RLEvalCallback recorded under each PATH: the final, best
and held-out scores over its runs, a comparison of the paths, a figure and a table.

With --module, score Lightning checkpoints instead, with the evaluation settings and
the frozen normalizer statistics that each one holds. A flag overrides what is stored."""

EPILOG = """\
A folder with an evaluations.jsonl is a run, and with --module a folder of checkpoints
is. There, * marks a run's best checkpoint, and ~ those that cannot be told from it:
compared episode by episode, the 95% interval of the difference includes zero.

The best of many scores is optimistic, since it was partly picked for its luck on
these episodes. Before you report it, score it on unseen ones, with trainer.test or
with --module and --held-out.

A checkpoint is data. An import path in it is followed only if you also give it as
--env or --trust. The exit status is 1 if any checkpoint could not be scored,
or any record could not be read."""

_OF_A_REPORT = ("paths", "module", "prefix", "metric", "mode", "json", "plot", "table", "labels")
"""The options that need no `--module`."""


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error}). Put keys in double quotes.") from None


def _json_or_text(text: str) -> Any:
    return _json(text) if text.lstrip().startswith(("{", "[")) else text


def _json_or_names(text: str) -> Any:
    """Read JSON, or names with commas between. Broken JSON may lack its first bracket, and must not pass for names."""
    is_json = text.lstrip().startswith("[") or any(mark in text for mark in '{}"')
    return _json(text) if is_json else _names(text)


def _names(text: str) -> list[str]:
    return [name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row] or [""]


def parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    top = argparse.ArgumentParser("rl-eval", description=DESCRIPTION, epilog=EPILOG, formatter_class=layout)
    top.add_argument("paths", nargs="+", metavar="PATH", help="a folder of runs, a record or a checkpoint")
    top.add_argument("--module", help="score checkpoints of this LightningModule, as in my_project.PPO")
    top.add_argument("--module-kwargs", type=_json, default={}, metavar="JSON", help="for its constructor")
    top.add_argument("--prefix", help="which callback's scores or settings to use, if there are several")
    top.add_argument("--trust", action="append", default=[], metavar="NAME", help="an import path that may be followed")
    top.add_argument("--trust-all", action="store_true", help="load anything; the files can then run any code")
    _add_settings(top.add_argument_group("settings").add_argument)
    ranking = top.add_argument_group("ranking")
    ranking.add_argument("--metric", metavar="NAME", help="by default what ModelCheckpoint monitored, else avg_reward")
    ranking.add_argument("--mode", choices=("max", "min"), help="whether a higher or a lower metric is better")
    ranking.add_argument("--held-out", action="store_true", help="score each run's best again, on unseen seeds")
    output = top.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one object a line instead of the table")
    output.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves with their bands; needs [plot]")
    output.add_argument("--table", type=Path, metavar="FILE", help="write the summary as .csv, .md or .tex")
    output.add_argument("--labels", type=_names, metavar="A,B", help="a name for each PATH, in tables and figures")
    output.add_argument("--film", type=int, metavar="SEED", help="film that episode as MP4; needs [video]")
    output.add_argument("--film-dir", type=Path, default=Path(), metavar="DIR", help="by default the working folder")
    output.add_argument(
        "--save-episodes", type=Path, metavar="DIR", help="of each run's best checkpoint, for Minari; needs [minari]"
    )
    return top


def _add_settings(add: Callable[..., object]) -> None:
    readers: dict[str, dict[str, Any]] = {
        "text": {},
        "switch": {"action": argparse.BooleanOptionalAction},
        "json": {"type": _json},
        "json or text": {"type": _json_or_text},
        "json or names": {"type": _json_or_names},
    }
    for name, setting in TABLE.items():
        if (flag := setting.flag) is not None:
            shown = {key: value for key, value in (("metavar", flag.metavar), ("choices", flag.choices)) if value}
            text = setting.described(flag.note, with_default=not flag.overrides_stored)
            add(f"--{name.replace('_', '-')}", help=text, **shown, **readers[flag.reads])


def main(arguments: Sequence[str] | None = None) -> int:
    top = parser()
    options = top.parse_args(arguments)
    tell = cache(_tell)  # Each note once.
    try:
        if options.module is None:
            _refuse_flags_that_play(top, options)
            from rl_eval_callback.cli.report import run
        else:
            from rl_eval_callback.cli.command import run
        return run(options, tell)
    except EvalError as error:
        tell(str(error))
        return 2


def _tell(note: str) -> None:
    from tqdm import tqdm

    tqdm.write(f"rl-eval: {note}", sys.stderr)


def _refuse_flags_that_play(top: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name, value in vars(options).items():
        if name not in _OF_A_REPORT and value != top.get_default(name):
            raise EvalError(
                f"`--{name.replace('_', '-')}` is for scoring checkpoints, so it needs `--module`, as in `--module "
                "my_project.PPO`. Without that, the recorded scores are reported and nothing is played."
            )
