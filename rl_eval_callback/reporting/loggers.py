"""Send each evaluation to each of the Trainer's loggers, in the form that it can take."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import fsspec

from rl_eval_callback.reporting.wandb_run import WandbReport, histogram, videos_may_fail
from rl_eval_callback.results import Episode, EvalResult
from rl_eval_callback.support.foreign import is_lightnings, patched


def film_name(episode: Episode) -> str:
    task = "" if episode.task is None else re.sub(r"[^\w.-]", "_", episode.task) + "-"
    return f"{task}seed={episode.seed}.mp4"


def join_tensorboards_hparams(loggers: Sequence[Any], settings: dict[str, Any], stack: ExitStack) -> None:
    """Until `stack` closes, add our settings to any hparams that a `TensorBoardLogger` is given.

    TensorBoard shows only the first set of a run, and Lightning logs the module's before training starts.
    """
    for logger in loggers:
        if is_lightnings(logger, "TensorBoardLogger"):
            # Callbacks share one stand-in. They close in the order of their set-up, so nested ones would not unwind.
            if not isinstance(logger.log_hyperparams, _WithSettings):
                stack.enter_context(patched(logger, "log_hyperparams", _WithSettings(logger.log_hyperparams)))
            logger.log_hyperparams.settings |= settings


class _WithSettings:
    """Stands in for a logger's `log_hyperparams`."""

    def __init__(self, log: Callable[..., None]) -> None:
        self._log = log
        self.settings: dict[str, Any] = {}

    def __call__(self, params: Any, *others: Any, **keywords: Any) -> None:
        given = vars(params) if isinstance(params, Namespace) else params or {}
        self._log({**given, **self.settings}, *others, **keywords)


def _try_to_log(logger: Any, settings: dict[str, Any]) -> bool:
    """Log these settings, and return whether the logger took them. No logger may end a run over them."""
    try:
        logger.log_hyperparams(dict(settings))
    except Exception:
        return False
    return True


class Reports:
    """Logs one callback's results on rank 0.

    It calls the loggers directly, since `self.log` drops and repeats points.
    """

    def __init__(
        self,
        loggers: Sequence[Any],
        prefix: str,
        own_axis: bool,
        root: str,
        wandb_keys: Callable[[Any], tuple[str, bool]],
    ) -> None:
        """`wandb_keys` gives a W&B logger's own prefix, and whether it logs Lightning's step."""
        self._prefix, self._own_axis = prefix, own_axis
        self._loggers = loggers
        self._wandb = [
            WandbReport(logger, prefix, own_axis, *wandb_keys(logger))
            for logger in loggers
            if is_lightnings(logger, "WandbLogger")
        ]
        self._others = [logger for logger in loggers if not is_lightnings(logger, "WandbLogger")]
        self._root = root

    def log_settings(self, settings: dict[str, Any]) -> None:
        for logger in self._loggers:
            # MLflow refuses to change a parameter, and holds the module's `5e4` to differ from our `50000`.
            if not _try_to_log(logger, settings):
                for name, value in settings.items():
                    _try_to_log(logger, {name: value})

    def log(self, scalars: dict[str, float], result: EvalResult | None, step: int) -> None:
        counter = int(scalars[f"{self._prefix}/step"])
        for report in self._wandb:
            report.log(scalars, result, step)
        for logger in self._others:
            # These two can plot against nothing but the step that they are given.
            axis = counter if self._own_axis and is_lightnings(logger, "TensorBoardLogger", "MLFlowLogger") else step
            logger.log_metrics(dict(scalars), axis)
            if result is not None and is_lightnings(logger, "TensorBoardLogger"):
                logger.experiment.add_histogram(f"{self._prefix}/returns", result.returns, axis, histogram(result)[1])
            logger.save()
        if result is not None and result.videos and not self._wandb:
            with videos_may_fail():
                self._write_videos(result, counter)

    def log_best(self, summary: dict[str, float]) -> None:
        for report in self._wandb:
            report.log_best(summary)

    def finish(self) -> None:
        for report in self._wandb:
            report.finish()

    def _write_videos(self, result: EvalResult, counter: int) -> None:
        log_dir = next(filter(None, (getattr(logger, "log_dir", None) for logger in self._loggers)), self._root)
        files, folder = fsspec.url_to_fs(os.path.join(log_dir, "videos", self._prefix))
        files.makedirs(folder, exist_ok=True)
        for index, video in result.videos.items():
            path = f"{folder}/step={counter}-{film_name(result.episodes[index])}"
            try:
                files.pipe_file(path, video)
            except Exception:
                with suppress(FileNotFoundError):
                    files.rm_file(path)
                raise
