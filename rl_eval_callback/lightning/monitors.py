"""Make the stock monitors act once on each score, and at no other time.

Left alone, they read `callback_metrics` on their own schedule, and so pair old scores with new weights.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from rl_eval_callback.errors import did_you_mean
from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.private import Trainer
from rl_eval_callback.results import METRIC_NAMES, TASK_METRIC_NAMES, is_higher_better, is_task_metric
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_lightnings, patched

_TRAINING_STATE = ("optimizer_states", "lr_schedulers", "current_model_state", "averaging_state")


class PastTrainer:
    """Stands in for the Trainer, as it was when the weights were taken, while a `ModelCheckpoint` saves."""

    def __init__(self, trainer: Trainer, our_key: str) -> None:
        self._trainer = trainer
        self._our_key = our_key
        self.global_step = trainer.global_step
        self.current_epoch = trainer.current_epoch
        self.callback_metrics = dict(trainer.callback_metrics)
        self._staged: dict[str, Any] | None = None
        self._weights: dict[str, Any] | None = None
        self.dump: Callable[[], dict[str, Any]] = partial(private.dump_checkpoint, trainer)
        """Makes the checkpoint."""
        self.revise: Callable[[dict[str, Any]], None] = lambda callback_states: None
        """Brings the callbacks' states in the checkpoint up to date with the score."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def hold_weights(self, state_dict: dict[str, Any]) -> None:
        """Keep the weights that are being scored, where a checkpoint would hold others."""
        self._weights = _copy_to_cpu(state_dict)

    def stage(self) -> None:
        """Keep a whole checkpoint now, for a score that will arrive when training has moved on."""
        self._staged = _copy_to_cpu(self.dump())

    def save_checkpoint(self, filepath: str, weights_only: bool = False) -> None:
        checkpoint = self.dump() if self._staged is None else dict(self._staged)
        self.revise(checkpoint["callbacks"])
        if self._weights is not None:
            checkpoint["state_dict"] = {
                name: self._weights.get(name, each) for name, each in checkpoint["state_dict"].items()
            }
        if weights_only:  # Lightning would leave out our state too, and with it the statistics that earned the score.
            checkpoint = {key: value for key, value in checkpoint.items() if key not in _TRAINING_STATE}
            # A saver's key tells `rl-eval` which metric ranked this run.
            kept = {self._our_key, *(each.state_key for each in self._trainer.checkpoint_callbacks)}
            checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if key in kept}
        self._trainer.strategy.save_checkpoint(checkpoint, filepath)
        self._trainer.strategy.barrier("RLEvalCallback.save_checkpoint")


def _copy_to_cpu(checkpoint: dict[str, Any]) -> dict[str, Any]:
    tensors = (leaf for _, leaf in trees.leaves(checkpoint) if isinstance(leaf, torch.Tensor))
    return copy.deepcopy(checkpoint, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors})


class Monitors:
    """The Trainer's monitors of one prefix's metrics. Their own triggers are off until `stack` closes."""

    def __init__(self, trainer: Trainer, prefix: str, tasks: Collection[str], stack: ExitStack) -> None:
        self._trainer = trainer
        self._prefix, self._tasks = prefix, tasks
        watching = [each for each in trainer.callbacks if self._is_ours(getattr(each, "monitor", None))]
        self.savers = [each for each in watching if is_lightnings(each, "ModelCheckpoint")]
        self._stoppers = [each for each in watching if is_lightnings(each, "EarlyStopping")]
        self._plateaus = [
            config
            for config in trainer.lr_scheduler_configs
            if config.reduce_on_plateau and self._is_ours(config.monitor)
        ]
        self._missed: set[str] = set()
        for saver in self.savers:
            private.switch_off_ranking(saver, stack)
        for stopper in self._stoppers:
            private.switch_off_stopping(stopper, stack)
        for config in self._plateaus:
            stack.enter_context(patched(config, "frequency", sys.maxsize))
        watched = [(each, each.monitor) for each in (*self.savers, *self._stoppers)]
        self.modes: dict[str, str] = {}
        """The mode of each monitored metric, by its name without the prefix."""
        for monitor, name in (*watched, *((config.scheduler, config.monitor) for config in self._plateaus)):
            if mode := getattr(monitor, "mode", None):
                self.modes.setdefault(name.removeprefix(f"{prefix}/"), mode)
            if mode == "min" and is_higher_better(name):
                warnings.warn(
                    f"{type(monitor).__name__} takes a lower {name!r} as better. Pass mode='max'.", stacklevel=1
                )

    def warn_of_misspelt(self) -> None:
        """Warn of a monitored name that is nearly one of ours. The module may log its own under our prefix."""
        ours = [f"{self._prefix}/{name}" for name in METRIC_NAMES]
        ours += [f"{self._prefix}/{task}/{name}" for task in self._tasks for name in TASK_METRIC_NAMES]
        for callback in self._trainer.callbacks:
            name = getattr(callback, "monitor", None)
            if isinstance(name, str) and name.startswith(f"{self._prefix}/") and not self._is_ours(name):
                other_library = name.endswith("/mean_reward") and f" Here it is called '{self._prefix}/avg_reward'."
                if hint := other_library or did_you_mean(name, ours, cutoff=0.9):
                    warnings.warn(
                        f"{type(callback).__name__} monitors {name!r}, which we do not log.{hint}", stacklevel=1
                    )

    def judge(
        self, scores: dict[str, torch.Tensor], past: PastTrainer, our_state: Callable[[dict[str, Any]], None]
    ) -> None:
        """Let each monitor act on a score. Checkpoints go last, so that they hold what the others made of it."""
        trainer = self._trainer
        self._warn_of_missing(scores)
        for config in self._plateaus:
            if config.monitor in scores:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, scores[config.monitor])
        for stopper in self._stoppers:
            if stopper.monitor in scores:
                private.consider_stopping(stopper, trainer)

        def revise(callback_states: dict[str, Any]) -> None:
            callback_states |= {each.state_key: each.state_dict() for each in (*self.savers, *self._stoppers)}
            our_state(callback_states)

        past.revise = revise
        past.callback_metrics |= scores
        for saver in self.savers:
            if saver.monitor in scores and not trainer.fast_dev_run:
                private.rank(saver, past)

    def refresh_last(self) -> None:
        if self._trainer.fast_dev_run:
            return
        for saver in self.savers:
            private.save_last(saver, self._trainer)

    def _is_ours(self, monitor: Any) -> bool:
        if not isinstance(monitor, str) or not monitor.startswith(f"{self._prefix}/"):
            return False
        name = monitor.removeprefix(f"{self._prefix}/")
        of_tasks = (name.removeprefix(f"{task}/") for task in self._tasks)
        return name in METRIC_NAMES or name.startswith("metrics/") or any(map(is_task_metric, of_tasks))

    def _warn_of_missing(self, scores: dict[str, torch.Tensor]) -> None:
        for name in (each.monitor for each in (*self._plateaus, *self._stoppers, *self.savers)):
            if name not in scores and name not in self._missed:
                self._missed.add(name)
                warnings.warn(
                    f"{name!r} is monitored, but the env has not reported it. The monitor waits for it.", stacklevel=1
                )
