"""Send each evaluation to each of the Trainer's loggers, in the form that it can take."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl_eval_callback.reporting.wandb_run import WandbReport, histogram, videos_may_fail
from rl_eval_callback.results import Episode, EvalResult
from rl_eval_callback.support.foreign import is_lightnings


def film_name(episode: Episode) -> str:
    task = "" if episode.task is None else re.sub(r"[^\w.-]", "_", episode.task) + "-"
    return f"{task}seed={episode.seed}.mp4"


def _accepts(logger: Any, settings: dict[str, Any]) -> bool:
    """No logger may end a run over them."""
    try:
        logger.log_hyperparams(dict(settings))
    except Exception:
        return False
    return True


class Reports:
    """For rank 0. It goes to the loggers directly, since `self.log` drops and repeats points."""

    def __init__(
        self,
        loggers: Sequence[Any],
        prefix: str,
        own_axis: bool,
        root: str,
        wandb_keys: Callable[[Any], tuple[str, bool]],
    ) -> None:
        """`wandb_keys` gives a W&B logger's own prefix, and whether it logs Lightning's step."""
        self._prefix = prefix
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
            if not _accepts(logger, settings):
                for name, value in settings.items():
                    _accepts(logger, {name: value})

    def log(self, scalars: dict[str, float], result: EvalResult | None, step: int) -> None:
        for report in self._wandb:
            report.log(scalars, result, step)
        for logger in self._others:
            logger.log_metrics(dict(scalars), step)
            if result is not None and is_lightnings(logger, "TensorBoardLogger"):
                logger.experiment.add_histogram(f"{self._prefix}/returns", result.returns, step, histogram(result)[1])
            logger.save()
        if result is not None and result.videos and not self._wandb:
            with videos_may_fail():
                self._write_videos(result, int(scalars[f"{self._prefix}/step"]))

    def log_best(self, summary: dict[str, float]) -> None:
        for report in self._wandb:
            report.log_best(summary)

    def finish(self) -> None:
        for report in self._wandb:
            report.finish()

    def _write_videos(self, result: EvalResult, counter: int) -> None:
        log_dir = next(filter(None, (getattr(logger, "log_dir", None) for logger in self._loggers)), self._root)
        folder = Path(log_dir, "videos", self._prefix)
        folder.mkdir(parents=True, exist_ok=True)
        for index, video in result.videos.items():
            path = folder / f"step={counter}-{film_name(result.episodes[index])}"
            try:
                path.write_bytes(video)
            except OSError:
                path.unlink(missing_ok=True)
                raise
