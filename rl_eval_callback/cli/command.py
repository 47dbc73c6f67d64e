"""`rl-eval` with `--module`: score each checkpoint, and print what was found."""

import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rl_eval_callback.checkpoints.trust import Trust
from rl_eval_callback.cli import json_lines, outputs, tables
from rl_eval_callback.cli.loading import Loader
from rl_eval_callback.cli.ranking import Metric
from rl_eval_callback.cli.runs import Run, Scored, Tell, find_checkpoints, labelled, runs_of
from rl_eval_callback.cli.scoring import Scorer
from rl_eval_callback.cli.summaries import BEST, HELD_OUT, summaries_of
from rl_eval_callback.cli.whole_curves import whole_curves
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError, blamed_on, quote
from rl_eval_callback.lightning import config
from rl_eval_callback.reporting.minari_dataset import require_minari
from rl_eval_callback.rollout.video import require_encoder
from rl_eval_callback.settings import Settings


def run(options: Namespace, tell: Tell) -> int:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
    failed: list[Path] = []
    # The user's code may print, and standard output is for the results.
    with redirect_stdout(sys.stderr):
        groups = find_checkpoints(labelled(options.paths, options.labels))
        metric = options.metric and Metric.named(options.metric, options.prefix or "eval").name
        outputs.check(options)
        if options.film is not None:
            require_encoder()
        if options.save_episodes:
            require_minari(options.save_episodes)
        loader = _loader(options, tell)
        with closing(Scorer(loader, metric, options.film)) as scorer:
            scores = _score(scorer, list(groups), options.film_dir, failed)
            runs = runs_of(scores, groups, metric, options.mode, tell)
            if options.held_out:
                _score_held_out(scorer, runs, failed)
            if options.save_episodes:
                _save_episodes(scorer, runs, options, failed)
    if runs:
        over_runs = [each for each in summaries_of(runs, [HELD_OUT]) if len(each.scores) > 1]
        print(*(json_lines.of_checkpoints if options.json else tables.of_checkpoints)(runs, over_runs), sep="\n")
        curves = whole_curves(runs, options.paths, loader, tell) if options.plot else runs
        outputs.save(options, curves, summaries_of(runs, [BEST, HELD_OUT]))
    return int(bool(failed))


def _score(scorer: Scorer, paths: Sequence[Path], film_dir: Path, failed: list[Path]) -> list[Scored]:
    # Runs name their checkpoints alike, so each gets a folder for its films.
    root = os.path.commonpath([path.parent.resolve() for path in paths])
    scores = []
    for path in tqdm(paths, unit="checkpoint", leave=False, disable=None):
        with _may_fail(path, "was not scored", failed):
            scores.append(scorer.score(path, film_dir / path.parent.resolve().relative_to(root)))
    return scores


def _score_held_out(scorer: Scorer, runs: Sequence[Run], failed: list[Path]) -> None:
    for each in tqdm(runs, desc="held out", unit="run", leave=False, disable=None):
        with _may_fail(each.best.path, "was not scored on the held-out seeds", failed):
            each.held_out = scorer.score_held_out(each.best.path)


def _save_episodes(scorer: Scorer, runs: Sequence[Run], options: Namespace, failed: list[Path]) -> None:
    folders = find_checkpoints(labelled(options.paths, None))  # A dataset is named for its folder, not its label.
    for each in runs:
        with _may_fail(each.best.path, "did not have its episodes saved", failed):
            scorer.save_episodes(each.best.path, Path(folders[each.best.path]), options.save_episodes)


@contextmanager
def _may_fail(path: Path, outcome: str, failed: list[Path]) -> Iterator[None]:
    try:
        with blamed_on("Scoring it"):
            yield
    except EvalError as error:
        failed.append(path)
        tqdm.write(f"rl-eval: {path} {outcome}. {error}")


def _loader(options: Namespace, tell: Tell) -> Loader:
    """Make the loader from the flags, and refuse at once what would be wrong for every checkpoint."""
    flags = config.parse({name: value for name, value in vars(options).items() if name in config.PARSERS})
    try:
        module_class: Any = pkgutil.resolve_name(options.module)
    except (ImportError, AttributeError, ValueError) as error:
        raise EvalError(
            f"`--module {options.module}` cannot be imported from this folder. Write it as package.module.Class. "
            f"({quote(error)})"
        ) from error
    if not hasattr(module_class, "load_from_checkpoint"):
        raise EvalError(f"`--module {options.module}` must name a LightningModule class.")
    if "env" in flags:
        EnvSource.of(flags["env"], Settings())
    typed = [options.module, *options.trust, *(flags.get(name) for name in ("env", "success", "reset_options"))]
    typed += flags.get("episode_metrics", {}).values()
    typed += (task.get("env") for task in flags.get("tasks", {}).values())
    trust = Trust({each for each in typed if isinstance(each, str)}, options.trust_all)
    return Loader(module_class, flags, options.prefix, trust, options.module_kwargs, tell)
