"""What becomes of a finished evaluation: the loggers, the Trainer's metrics, the monitors and the record."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from rl_eval_callback.checkpoints import state_key
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.config import Config
from rl_eval_callback.lightning.monitors import Monitors, PastTrainer
from rl_eval_callback.lightning.private import Trainer
from rl_eval_callback.lightning.schedule import Schedule
from rl_eval_callback.reporting.loggers import Reports
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.outcome import Recognised

FAILURES_IN_A_ROW = 3

_log = logging.getLogger("rl_eval_callback")


@dataclass
class Record:
    """The last and the best result, each as {"step", "global_step", "metrics"}. Checkpoints carry them."""

    last: dict[str, Any] | None = None
    best: dict[str, Any] | None = None


@dataclass(frozen=True)
class Taken:
    """When the weights of an evaluation were taken."""

    counter: int
    log_step: int
    clips: bool | None
    """Whether training was known to clip by then."""
    trainer: PastTrainer


class Publisher:
    def __init__(self, trainer: Trainer, config: Config, record: Record, stack: ExitStack) -> None:
        self._trainer = trainer
        self._config = config
        self._record = record
        loggers = trainer.loggers if trainer.is_global_zero else []
        self.reports = Reports(
            loggers, config.prefix, config.step_counter is not None, trainer.default_root_dir, private.wandb_keys
        )
        self._keys: set[str] = set()
        self._failures = 0
        self.monitors = Monitors(trainer, config.prefix, stack)
        self.result: EvalResult | None = None
        self.recognised: Recognised | None = None

    def _introduce(self, seen: Recognised) -> None:
        config, settings = self._config, self._config.settings
        limit = min(filter(None, (seen.step_limit, settings.step_cap(seen.step_limit))))
        where = f", {settings.workers} worker{'s' * (settings.workers > 1)}" if settings.workers else ""
        counter = config.step_counter if isinstance(config.step_counter, str) else "`step_counter`"
        counted = f" of {'global_step' if config.step_counter is None else counter}" if config.every_n_steps else ""
        rank_zero_info(
            f"RLEvalCallback logs {config.prefix}/*\n"
            f"  policy:     {seen.policy}\n"
            f"  normalizer: {seen.normalizer}\n"
            f"  env:        {seen.env}, {seen.rows} rows, step limit {limit:,}\n"
            f"  schedule:   {settings.num_episodes} episodes {Schedule.of(config)}{counted}{where}"
            + ", in the background"
            * config.background
        )
        self.reports.log_settings(config.hyperparameters(seen.rows))
        self.monitors.warn_of_misspelt()

    def publish(self, result: EvalResult, seen: Recognised | None, taken: Taken) -> None:
        if self.result is None and seen is not None:
            self.recognised = seen
            self._introduce(seen)
        self._failures, self.result = 0, result
        record = self._record
        metrics = {name: value for name, value in result.metrics.items() if name != "duration_s"}
        record.last = {"step": taken.counter, "global_step": taken.trainer.global_step, "metrics": metrics}
        if record.best is None or metrics["avg_reward"] > record.best["metrics"]["avg_reward"]:
            record.best = record.last
        scores = self._announce(
            {**result.metrics, "failed": 0.0}, result if self._trainer.is_global_zero else None, taken
        )
        self.reports.log_best(record.best["metrics"]["avg_reward"], record.best["step"])

        def our_state(callback_states: dict[str, Any]) -> None:
            key = state_key(self._config.prefix)
            callback_states[key] = {**callback_states[key], **vars(record), "owed": False, "clips": taken.clips}

        self.monitors.judge(scores, taken.trainer, our_state)

    def fail(self, error: EvalError, taken: Taken) -> None:
        if self.result is None:
            raise error
        self._failures += 1
        self._announce({"failed": 1.0}, None, taken)
        if self._failures >= FAILURES_IN_A_ROW:
            raise EvalError(f"{self._failures} evaluations in a row have failed. The last: {error}") from error
        if self._trainer.is_global_zero:
            _log.error("The evaluation at step %d failed, and training goes on.", taken.counter, exc_info=error)

    def finish(self) -> None:
        self.monitors.refresh_last()
        self.reports.finish()

    def _announce(self, metrics: dict[str, float], result: EvalResult | None, taken: Taken) -> dict[str, torch.Tensor]:
        prefix = self._config.prefix
        scalars = {f"{prefix}/{name}": value for name, value in {**metrics, "step": float(taken.counter)}.items()}
        self.reports.log(scalars, result, taken.log_step)
        # In float64, so that a checkpoint's score is the logged one to the bit.
        tensors = dict(zip(scalars, torch.tensor(list(scalars.values()), dtype=torch.float64).unbind(), strict=True))
        shown = {key: scalars[key] for key in (f"{prefix}/avg_reward", f"{prefix}/success_rate") if key in scalars}
        for table, values in ((self._trainer.callback_metrics, tensors), (self._trainer.progress_bar_metrics, shown)):
            for stale in self._keys:
                table.pop(stale, None)
            table.update(values)
        self._keys = set(scalars)
        return tensors
