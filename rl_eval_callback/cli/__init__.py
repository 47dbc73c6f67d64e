"""The `rl-eval` command. Only its arguments are here, so that `--help` does not wait for torch."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl_eval_callback.settings.table import TABLE

DESCRIPTION = """\
Score Lightning checkpoints with the evaluation settings and the frozen normalizer
statistics that each one holds. A flag overrides what is stored."""

EPILOG = """\
A folder of checkpoints is a run. In the table, * marks a run's best checkpoint, and
~ those that cannot be told from it: compared episode by episode, the 95% interval
of the difference includes zero.

The best of many scores is optimistic, since it was partly picked for its luck on
these episodes. Before you report it, score it on unseen ones with --held-out. Each
PATH that holds several runs then gets a summary over them.

A checkpoint is data. An import path in it is followed only if you also give it as
--env or --trust. The exit status is 1 if any checkpoint could not be scored."""


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error}). Put keys in double quotes.") from None


def _json_or_text(text: str) -> Any:
    return _json(text) if text.lstrip().startswith(("{", "[")) else text


def _json_or_names(text: str) -> Any:
    """No name holds a brace or a quote, so such text is JSON, also where its start has been lost."""
    is_json = text.lstrip().startswith("[") or any(mark in text for mark in '{}"')
    return _json(text) if is_json else [name.strip() for name in text.split(",")]


def parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    top = argparse.ArgumentParser("rl-eval", description=DESCRIPTION, epilog=EPILOG, formatter_class=layout)
    top.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="checkpoints, or folders of *.ckpt files")
    top.add_argument("--module", required=True, help="the LightningModule's import path, as in my_project.PPO")
    top.add_argument("--module-kwargs", type=_json, default={}, metavar="JSON", help="for its constructor")
    top.add_argument("--prefix", help="which callback's settings to use, if there are several")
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
    options = parser().parse_args(arguments)
    from rl_eval_callback.cli.command import run

    return run(options)
