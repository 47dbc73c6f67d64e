"""Save training's state before an error of ours ends the fit.

It cannot wait for `on_exception`, which Lightning does not call in the processes of `ddp_spawn`.
"""

import math
import os
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.private import Monitor, Trainer
from rl_eval_callback.lightning.ranks import OneRank
from rl_eval_callback.lightning.timing import savers_of
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_a, patched

PATIENCE_S = 20
"""How long to wait for the other ranks to meet the same error. A refusal or a failed evaluation reaches all at once."""


class Rescue:
    """One error on its way out of a fit."""

    def __init__(self, error: Exception, trainer: Trainer, ranks: OneRank, prefix: str) -> None:
        """Wait for the other ranks, since saving the usual way takes them all."""
        self.error, self._trainer = error, trainer
        self._ours = next(each for each in trainer.callbacks if is_a(each, "RLEvalCallback") and each.prefix == prefix)
        self._savers = savers_of(trainer)
        self.has_all_ranks = False
        with suppress(SIGTERMException, Exception):  # One has not come, or has died.
            self.has_all_ranks = ranks.regroup(trainer.global_step, PATIENCE_S)

    def save(self, has_trainings_weights: bool) -> None:
        """Save a checkpoint, and add to the error's message where it is, or why there is none."""
        step = self._trainer.global_step
        try:
            said = f"Training's state at step {step} was saved to {self._write(has_trainings_weights)}."
        except Exception as failure:
            said = f"Training's state at step {step} could not be saved: {quote(failure)}"
        if isinstance(self.error, EvalError):
            self.error.args = (f"{self.error}\n{said}",)
        else:
            self.error.add_note(said)

    def _write(self, is_sound: bool) -> str:
        trainer, strategy = self._trainer, self._trainer.strategy
        with ExitStack() as stack:
            try:
                our_state = self._ours.state_dict()
            except Exception:  # The same fault again, perhaps. It must not cost the weights.
                is_sound = False
                stack.enter_context(patched(self._ours, "state_dict", dict))
            else:
                is_sound &= not _has_diverged(trainer.lightning_module, our_state)
            if not self.has_all_ranks:
                return self._write_alone()
            is_sound = strategy.reduce_boolean_decision(is_sound, all=True)
            keepers = [each for each in self._savers if strategy.broadcast(is_sound and self._may_refresh_last(each))]
            for saver in keepers:
                private.save_last(saver, trainer)
            if keepers:
                return str(keepers[0].last_model_path)
            path: str = strategy.broadcast(self._new_path())
            trainer.save_checkpoint(path, weights_only=False)
            return path

    def _write_alone(self) -> str:
        """Save without the other ranks.

        Under DDP each holds all of training's state, unless the optimizer is sharded.
        """
        trainer = self._trainer
        if any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers):
            raise EvalError("The other ranks hold parts of the optimizer, and have not stopped with this one.")
        path = self._new_path(f"-rank={trainer.global_rank}")
        trainer.strategy.checkpoint_io.save_checkpoint(private.dump_checkpoint(trainer), path)
        return path

    def _may_refresh_last(self, saver: Monitor) -> bool:
        """Whether it keeps a `last.ckpt` to resume from. One that another fit wrote may be further along."""
        if not saver.save_last or saver.save_last == "link" or saver.save_weights_only:
            return False
        path = saver.last_model_path or saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
        resumed = self._trainer.ckpt_path
        is_resumed = resumed is not None and os.path.realpath(resumed) == os.path.realpath(path)
        return private.has_saved(saver) or is_resumed or not _exists(path)

    def _new_path(self, suffix: str = "") -> str:
        folder = self._savers[0].dirpath if self._savers else self._trainer.default_root_dir
        stem = os.path.join(folder, f"stopped-step={self._trainer.global_step}{suffix}")
        paths = (f"{stem}-v{version}.ckpt" if version else f"{stem}.ckpt" for version in count())
        return next(path for path in paths if not _exists(path))


def _exists(path: str) -> bool:
    return bool(get_filesystem(path).exists(path))


def _has_diverged(module: torch.nn.Module, our_state: dict[str, Any]) -> bool:
    """Whether the weights or the statistics are spoilt, which is often why evaluations fail.

    Only the weights need be finite, since a buffer may be a mask that holds infinity.
    """
    statistics = [*module.buffers(), our_state["normalizer"], our_state["policy_arrays"]]
    weights = filter(_is_dense, module.parameters())
    return _has_nan(statistics) or not all(each.isfinite().all() for each in weights)


def _has_nan(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return bool(value.isnan().any()) if _is_dense(value) else isinstance(value, float) and math.isnan(value)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not trees.is_lazy(value) and value.layout == torch.strided
