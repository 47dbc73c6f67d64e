"""All of Lightning's private API that we use. It is checked at set-up, so that a release which moves it says so.

Lightning has no public way to read its logger step, to switch off a monitor's own trigger, or to make a checkpoint
without writing it.
"""

from contextlib import ExitStack
from operator import attrgetter
from typing import Any, TypeAlias

import lightning

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import is_lightnings, patched

Trainer: TypeAlias = Any
"""A Trainer of `lightning.pytorch` or of `pytorch_lightning`, whose classes are unrelated. So are the next two."""
Module: TypeAlias = Any
Monitor: TypeAlias = Any

_USED = {
    "Trainer": (
        *("fit_loop.epoch_loop._batches_that_stepped", "fit_loop.epoch_loop._num_ready_batches_reached"),
        *("fit_loop.epoch_loop.batch_progress.total.processed", "fit_loop.epoch_loop.global_step"),
        *("fit_loop._combined_loader", "_checkpoint_connector.dump_checkpoint"),
        *("fit_loop.epoch_loop._results", "validate_loop._logged_outputs", "test_loop._logged_outputs"),
    ),
    "ModelCheckpoint": (
        "_save_topk_checkpoint",
        "_save_last_checkpoint",
        "_monitor_candidates",
        "_last_global_step_saved",
        "_last_checkpoint_saved",
    ),
    "EarlyStopping": ("_run_early_stopping_check",),
    "WeightAveraging": ("_average_model",),
    "WandbLogger": ("_wandb_init", "_prefix"),
}


def check(trainer: Trainer) -> None:
    for user in (trainer, *trainer.callbacks, *trainer.loggers):
        used = [(kind, path) for kind, paths in _USED.items() if is_lightnings(user, kind) for path in paths]
        for kind, path in used:
            try:
                attrgetter(path)(user)
            except AttributeError:
                raise EvalError(
                    f"Lightning {lightning.__version__} has no `{kind}.{path}`, which RLEvalCallback relies on. "
                    "Upgrade rl_eval_callback, or install 'lightning==2.6.*'."
                ) from None


class Counters:
    """The Trainer's counts of batches and steps. They are read after every batch, so the loop is looked up once."""

    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer.fit_loop.epoch_loop

    def global_step(self) -> int:
        return self._loop.global_step  # type: ignore[no-any-return]

    def logger_step(self) -> int:
        """The count at which Lightning logs."""
        return self._loop._batches_that_stepped  # type: ignore[no-any-return]

    def batches(self) -> int:
        return self._loop.batch_progress.total.processed  # type: ignore[no-any-return]

    def is_inside_a_batch(self) -> bool:
        progress = self._loop.batch_progress.current
        return bool(progress.started > progress.processed)


def is_last_batch(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def own_step_axis(trainer: Trainer) -> int | None:
    """The `n` of the module's `self.log("step", n)`, if it calls that. Lightning then logs at that step."""
    logged = trainer.fit_loop.epoch_loop._results.values()
    is_logged = any(each.meta.name == "step" and each.meta.logger for each in logged)
    return int(trainer.callback_metrics["step"]) if is_logged and "step" in trainer.callback_metrics else None


def evaluation_outputs(trainer: Trainer) -> list[dict[str, Any]]:
    """The list that the running `validate` or `test` will fill, print and return."""
    return (trainer.test_loop if trainer.testing else trainer.validate_loop)._logged_outputs  # type: ignore[no-any-return]


def averaged_models(averager: Any) -> int | None:
    """How many models a `WeightAveraging` has averaged; None outside a fit."""
    return None if averager._average_model is None else int(averager._average_model.n_averaged)


def average_of(averager: Any) -> Module:
    return averager._average_model.module


def training_loaders(trainer: Trainer) -> list[object]:
    return list(getattr(trainer.fit_loop._combined_loader, "flattened", ()))


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return dict(trainer._checkpoint_connector.dump_checkpoint(False))


def switch_off_ranking(saver: Monitor, stack: ExitStack) -> None:
    def leave_only_last(trainer: Trainer, candidates: object) -> None:
        # The stock code refreshes `last.ckpt` only when it believes that it has just saved.
        saver._last_global_step_saved = trainer.global_step

    stack.enter_context(patched(saver, "_save_topk_checkpoint", leave_only_last))


def rank(saver: Monitor, trainer: Trainer) -> None:
    type(saver)._save_topk_checkpoint(saver, trainer, saver._monitor_candidates(trainer))


def save_last(saver: Monitor, trainer: Trainer) -> None:
    saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))


def has_saved(saver: Monitor) -> bool:
    """Whether the saver has written a checkpoint in this process. A resume does not restore that."""
    return bool(saver._last_checkpoint_saved)


def switch_off_stopping(stopper: Monitor, stack: ExitStack) -> None:
    stack.enter_context(patched(stopper, "_run_early_stopping_check", lambda trainer: None))


def consider_stopping(stopper: Monitor, trainer: Trainer) -> None:
    type(stopper)._run_early_stopping_check(stopper, trainer)


def wandb_keys(logger: Any) -> tuple[str, bool]:
    """What a `WandbLogger` puts before each key, and whether it logs Lightning's step."""
    prefix = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
    return prefix, not logger._wandb_init.get("sync_tensorboard")
