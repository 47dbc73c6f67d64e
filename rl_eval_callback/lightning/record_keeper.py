"""Add each score to the record, and know in which folder that lies."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

import fsspec

from rl_eval_callback.errors import quote
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.private import Monitor, Trainer
from rl_eval_callback.lightning.timing import savers_of
from rl_eval_callback.reporting import record
from rl_eval_callback.reporting.task_names import recorded_task_of
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.outcome import SetupSummary

_WITHOUT_A_FOLDER: WeakValueDictionary[int, Monitor] = WeakValueDictionary()
"""The savers that were given no `dirpath`. They are kept by identity, since a subclass may not be hashable."""


def note_savers_without_a_folder(trainer: Trainer) -> None:
    """Note which savers have no `dirpath`. Call it before their own `setup`, which fills that in."""
    _WITHOUT_A_FOLDER.update((id(saver), saver) for saver in savers_of(trainer) if saver.dirpath is None)


class RecordKeeper:
    """Writes the lines of one `fit`, `validate` or `test`, on rank 0."""

    def __init__(
        self,
        trainer: Trainer,
        config: Config,
        fit: str | None,
        resumed: Sequence[Mapping[str, Any]],
        savers: Sequence[Monitor],
    ) -> None:
        """`savers` are those that monitor one of our metrics."""
        self._trainer, self._config, self._fit = trainer, config, fit
        self._resumed = tuple(record.Resumed(each["fit"], each["step"]) for each in resumed)
        self._stage = trainer.state.fn.value
        # A held-out score is logged under a prefix of its own, but belongs to its callback's curve.
        self._prefix = config.prefix.removesuffix("_test") if self._stage == "test" else config.prefix
        ranked_by = (record.Monitored(each.monitor.removeprefix(f"{self._prefix}/"), each.mode) for each in savers)
        self._monitored = next(ranked_by, None)
        self._task: str | None = None
        self._is_failing = False

    def add(self, result: EvalResult, global_step: int, setup: SetupSummary | None) -> None:
        if not self._trainer.is_global_zero or self._trainer.fast_dev_run:
            return
        try:
            if self._url is not None:
                record.append(self._url, self._line(result, global_step, setup), result.episodes)
            self._is_failing = False
        except Exception as error:  # Remote stores have errors of their own, and none is worth the run.
            if not self._is_failing:
                warnings.warn(
                    f"The score of step {result.step} could not be added to {record.FILE_NAME}. It is logged all the "
                    f"same, and each later one is tried again. ({quote(error)})",
                    stacklevel=1,
                )
            self._is_failing = True

    def _line(self, result: EvalResult, global_step: int, setup: SetupSummary | None) -> record.Line:
        assert result.step is not None
        if self._task is None:
            self._task = recorded_task_of(self._config.env, self._config.settings, setup.task if setup else None)
        return record.Line(
            version=record.VERSION,
            fit=self._fit,
            resumed=self._resumed,
            prefix=self._prefix,
            stage=self._stage,
            step=result.step,
            global_step=global_step,
            time=time.time(),
            task=self._task,
            monitored=self._monitored,
            metrics={**result.metrics},
        )

    @cached_property
    def _url(self) -> str | None:
        """Where the record lies. A checkpoint's score joins the nearest record above it that knows its fit, if any."""
        trainer = self._trainer
        if self._stage != "fit" and self._fit is not None and trainer.ckpt_path is not None:
            files, path = fsspec.url_to_fs(str(trainer.ckpt_path))
            for folder in PurePosixPath(path).parents:
                if record.mentions(url := files.unstrip_protocol(str(folder / record.FILE_NAME)), self._fit):
                    return str(url)
        own = _folder_of(trainer)
        return None if own is None else os.path.join(own, record.FILE_NAME)


def _folder_of(trainer: Trainer) -> str | None:
    """The run's folder.

    It is never a `checkpoints` that Lightning has named, since scripts take that one's only file.
    """
    savers = savers_of(trainer)
    if given := [saver for saver in savers if id(saver) not in _WITHOUT_A_FOLDER]:
        return str(given[0].dirpath)
    if savers:
        return os.path.dirname(str(savers[0].dirpath))
    for logger in trainer.loggers:
        if logger.save_dir is not None:  # Where Lightning would put `checkpoints`.
            version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
            return os.path.join(os.path.expanduser(logger.save_dir), str(logger.name), version)
    return None
