"""The `rl-eval` command. Only its arguments are here, so that `--help` does not wait for torch."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

DESCRIPTION = """\
Score Lightning checkpoints with the evaluation settings and the frozen normalizer
statistics that each one holds. A flag overrides what is stored."""

EPILOG = """\
In the table, * marks the best checkpoint, and ~ those that cannot be told from it:
compared episode by episode, the 95% interval of the difference includes zero.

The best of many scores is optimistic, since it was partly picked for its luck on
these episodes. Before you report it, re-score it on unseen episodes with --seed.

A checkpoint is data. An import path in it is followed only if you also give it as
--env or --trust. The exit status is 1 if any checkpoint could not be scored."""


def parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    top = argparse.ArgumentParser("rl-eval", description=DESCRIPTION, epilog=EPILOG, formatter_class=layout)
    top.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="checkpoints, or folders of *.ckpt files")
    top.add_argument("--module", required=True, help="the LightningModule's import path, as in my_project.PPO")
    top.add_argument("--module-kwargs", type=json.loads, default={}, metavar="JSON", help="for its constructor")
    top.add_argument("--prefix", help="which callback's settings to use, if there are several")
    top.add_argument("--trust", action="append", default=[], metavar="NAME", help="an import path that may be followed")
    settings = top.add_argument_group("settings")
    settings.add_argument("--env", help="a Gymnasium id, or a factory's import path")
    settings.add_argument("--env-kwargs", type=json.loads, metavar="JSON", help="as in '{\"g\": 9.8}'")
    settings.add_argument("--policy", metavar="PATH", help="an attribute path on the module")
    settings.add_argument("--normalizer", metavar="PATH", help="an attribute path on the module")
    for name in ("--num-episodes", "--num-envs", "--seed", "--max-episode-steps", "--worker-timeout"):
        settings.add_argument(name, metavar="N")
    settings.add_argument("--num-workers", metavar="N", help="or auto; by default 0")
    settings.add_argument("--backend", choices=("local", "ray"))
    for name in ("--deterministic", "--batched", "--clip-actions"):
        settings.add_argument(name, action=argparse.BooleanOptionalAction)
    settings.add_argument("--skip-checks", metavar="NAME,NAME")
    settings.add_argument("--info-keys", metavar="KEY,KEY")
    output = top.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one object a line instead of the table")
    output.add_argument("--plot", type=Path, metavar="FILE", help="draw the curve with its band; needs [plot]")
    output.add_argument("--film", type=int, metavar="SEED", help="film that episode as MP4; needs [video]")
    output.add_argument("--film-dir", type=Path, default=Path(), metavar="DIR", help="by default the working folder")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    from rl_eval_callback.cli.command import run

    return run(options)
