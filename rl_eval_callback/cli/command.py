"""Score each checkpoint, and print what was found."""

import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rl_eval_callback.cli import scoreboard
from rl_eval_callback.cli.loading import Loaded, Loader
from rl_eval_callback.cli.scoreboard import Scored
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.errors import EvalError, blamed_on, quote
from rl_eval_callback.evaluations import Evaluations
from rl_eval_callback.lightning import config, survey
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.video import require_encoder
from rl_eval_callback.settings import Settings


def run(options: Namespace) -> int:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
    board: list[Scored] = []
    # The user's code may print, and standard output is for the results.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        try:
            paths, loader = list(dict.fromkeys(_files(options.paths))), _loader(options)
        except EvalError as error:
            print(f"rl-eval: {error}")
            return 2
        scorer = Scorer(stack, options.film, options.film_dir)
        for path in stack.enter_context(tqdm(paths, unit="checkpoint", leave=False, disable=None)):
            try:
                with blamed_on("Scoring it"):
                    board.append(scorer.score(path, loader.load(path)))
            except EvalError as error:
                tqdm.write(f"rl-eval: {path} was not scored. {error}")
    board.sort(key=lambda scored: (scored.step, scored.global_step))
    if board:
        print(*(scoreboard.json_lines(board) if options.json else [scoreboard.table(board)]), sep="\n")
        if options.plot:
            scoreboard.plot(board, options.plot)
    return int(len(board) < len(paths))


class Scorer:
    """Keeps envs and workers for as long as the checkpoints agree on the settings."""

    def __init__(self, stack: ExitStack, film_seed: int | None, film_dir: Path) -> None:
        self._stack = stack
        self._film_seed = film_seed
        self._film_dir = film_dir
        self._evaluations: dict[str, Evaluations] = {}

    def score(self, path: Path, loaded: Loaded) -> Scored:
        try:
            result = self._evaluate(loaded, loaded.config.settings)
            if self._film_seed is not None:
                self._film(path, loaded, self._film_seed)
        finally:
            for _, env in survey.held_envs(loaded.module):
                env.close()
        return Scored(path, loaded.step, loaded.global_step, result)

    def _film(self, path: Path, loaded: Loaded, seed: int) -> None:
        settings = replace(loaded.config.settings, num_videos=1)
        if not 0 <= seed - settings.seed < settings.num_episodes:
            settings = replace(settings, seed=seed, num_episodes=1)
        for video in self._evaluate(loaded, settings, [seed - settings.seed]).videos.values():
            self._film_dir.mkdir(parents=True, exist_ok=True)
            target = self._film_dir / f"{path.stem}-seed={seed}.mp4"
            target.write_bytes(video)
            tqdm.write(f"Filmed {target}")

    def _evaluate(self, loaded: Loaded, settings: Settings, film: Sequence[int] = ()) -> EvalResult:
        key = repr((loaded.config.env, settings))
        if key not in self._evaluations:
            self._evaluations[key] = self._stack.enter_context(closing(Evaluations(loaded.config.env, settings)))
        return self._evaluations[key].run(loaded.subject, film=film)


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        found = sorted(path.rglob("*.ckpt")) if path.is_dir() else [path] if path.exists() else []
        if not found:
            raise EvalError(f"{path} holds no *.ckpt file." if path.is_dir() else f"{path} does not exist.")
        yield from found


def _loader(options: Namespace) -> Loader:
    """Refuses at once what would be wrong for every checkpoint."""
    flags = config.parse({name: value for name, value in vars(options).items() if name in config.PARSERS})
    if options.plot and find_spec("matplotlib") is None:
        raise EvalError("`--plot` needs matplotlib. Install this package's `[plot]` extra.")
    if options.film is not None:
        require_encoder()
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
    return Loader(
        module_class,
        flags,
        options.prefix,
        {*options.trust, options.module, flags.get("env", "")},
        options.module_kwargs,
    )
