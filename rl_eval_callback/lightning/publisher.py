"""What becomes of a finished evaluation: the record, the loggers, the Trainer's metrics and the monitors."""

import logging
import math
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info

from rl_eval_callback.checkpoints import state_key
from rl_eval_callback.errors import EvalError, counted
from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.config import Config, hparam_stem
from rl_eval_callback.lightning.monitors import Monitors, PastTrainer
from rl_eval_callback.lightning.private import Trainer
from rl_eval_callback.lightning.record_keeper import RecordKeeper
from rl_eval_callback.lightning.schedule import describe_schedule
from rl_eval_callback.lightning.stored_state import Scored
from rl_eval_callback.reporting.loggers import Reports, join_tensorboards_hparams
from rl_eval_callback.results import EvalResult
from rl_eval_callback.rollout.outcome import SetupSummary

FAILURES_IN_A_ROW = 3

_log = logging.getLogger("rl_eval_callback")


@dataclass
class Scoreboard:
    """The id of a fit, with its last result and its best ones. Each result is {"step", "global_step", "metrics"}."""

    last: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    best_success: dict[str, Any] | None = None
    best_monitored: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The best result by each other monitored metric, under its name."""
    fit: str = field(default_factory=lambda: str(uuid.uuid4()))
    """The fit's id. It is from the operating system's randomness, which no seed repeats and training does not use."""
    resumed_fits: list[dict[str, Any]] = field(default_factory=list)
    """Each earlier {"fit"} with the {"step"} of its checkpoint that was resumed, oldest first."""

    @classmethod
    def resumed(cls, state: Mapping[str, Any]) -> Self:
        """The scoreboard of a new fit that goes on from a checkpoint. Formats 1 and 2 name no fit."""
        earlier = [*state["resumed_fits"], {"fit": state["fit"], "step": state["step"]}] if state.get("fit") else []
        bests = state["best"], state["best_success"], state.get("best_monitored", {})
        return cls(state["last"], *bests, resumed_fits=earlier)

    def state(self) -> dict[str, Any]:
        """Its part of our state in a checkpoint."""
        return dict(vars(self))

    def add(self, entry: dict[str, Any], modes: Mapping[str, str]) -> None:
        """Take in a result. `modes` has "max" or "min" for each monitored metric."""
        bests = {"avg_reward": self.best, "success_rate": self.best_success, **self.best_monitored}
        for name, mode in {**modes, "avg_reward": "max", "success_rate": "max"}.items():
            best, score, sign = bests.get(name), entry["metrics"].get(name, math.nan), 1 if mode == "max" else -1
            if not math.isnan(score) and (best is None or sign * score > sign * best["metrics"][name]):
                bests[name] = entry
        self.last, self.best, self.best_success = entry, bests.pop("avg_reward"), bests.pop("success_rate")
        self.best_monitored = {name: best for name, best in bests.items() if best}

    def summary(self) -> dict[str, float]:
        """Each best score and its step, under the names that W&B shows."""
        bests = [("avg_reward", "best_step", self.best), ("success_rate", "best_success_step", self.best_success)]
        bests += [(name, f"best_{name}_step", best) for name, best in self.best_monitored.items()]
        summary: dict[str, float] = {}
        for name, step_key, best in bests:
            if best:
                summary |= {f"best_{name}": best["metrics"][name], step_key: best["step"]}
        return summary


@dataclass
class TakenAt:
    """The moment at which the weights of an evaluation were taken."""

    counter: int
    log_step: int
    clips: bool | None
    """Whether training was known to clip by then."""
    trainer: PastTrainer
    scored: Scored | None = None
    """The state that is played; None outside a fit, and where only the set-up is checked."""


def prepare_loggers(trainer: Trainer, config: Config, stack: ExitStack) -> None:
    """Have our settings logged with the module's hparams. This is at set-up, before the number of rows is known."""
    settings = config.hyperparameters(config.settings.num_envs or 0)
    if not config.settings.num_envs:
        del settings[f"{hparam_stem(config.prefix)}_num_envs"]
    join_tensorboards_hparams(trainer.loggers, settings, stack)


class Publisher:
    """Passes on the results of one `fit`, `validate` or `test`, and counts the failures."""

    def __init__(
        self, trainer: Trainer, config: Config, board: Scoreboard | None, stack: ExitStack, fit: str | None = None
    ) -> None:
        """Outside a fit there is no `board`, the monitors are left alone, and `fit` is the one that trained."""
        self._trainer = trainer
        self._config = config
        self._board = board
        loggers = trainer.loggers if trainer.is_global_zero else []
        self.reports = Reports(
            loggers, config.prefix, config.step_counter is not None, trainer.default_root_dir, private.wandb_keys
        )
        self._keys: set[str] = set()
        self._failures = 0
        self._monitors = None if board is None else Monitors(trainer, config.prefix, config.settings.tasks, stack)
        self.has_savers = bool(self._monitors and self._monitors.savers)
        if board is not None:  # Any rank may have to save a checkpoint.
            fit = board.fit = trainer.strategy.broadcast(board.fit)
        savers = self._monitors.savers if self._monitors else []
        self._keeper = RecordKeeper(trainer, config, fit, board.resumed_fits if board else [], savers)
        self._unconcluded: list[tuple[EvalResult, dict[str, torch.Tensor], TakenAt]] = []
        self.result: EvalResult | None = None
        self.setup: SetupSummary | None = None
        self.raised_by_a_hook: Exception | None = None
        """An error from `on_rl_eval_end`. That is the user's own way to end a fit, as a pruned trial does."""

    def introduce(self, seen: SetupSummary | None) -> None:
        """Say once how the set-up was understood."""
        if self.setup is not None or seen is None:
            return
        self.setup, config, settings = seen, self._config, self._config.settings
        if self._monitors is None:
            return
        limit = min(filter(None, (seen.step_limit, settings.step_cap(seen.step_limit))))
        tasks = f"{len(settings.tasks)} tasks; the first is " if len(settings.tasks) > 1 else ""
        rank_zero_info(
            f"RLEvalCallback logs {config.prefix}/*\n"
            f"  policy:     {seen.policy}\n"
            f"  normalizer: {seen.normalizer}\n"
            f"  env:        {tasks}{seen.env}, {counted(seen.rows, 'row')}, step limit {limit:,}\n"
            f"  schedule:   {describe_schedule(config)}"
        )
        self.reports.log_settings(config.hyperparameters(seen.rows))
        self._monitors.warn_of_misspelt()

    def publish(self, result: EvalResult, taken: TakenAt) -> None:
        """Give a result to the record, the loggers and the Trainer's metrics. `conclude` does the rest."""
        result = replace(result, step=taken.counter, prefix=self._config.prefix)
        self._failures, self.result = 0, result
        self._keeper.add(result, taken.trainer.global_step, self.setup)
        scores = self._announce(
            {**result.metrics, "failed": 0.0}, result if self._trainer.is_global_zero else None, taken
        )
        self._unconcluded.append((result, scores, taken))

    def conclude(self, refresh_last: bool = True) -> None:
        """Let the monitors act on what has been published, and then call the `on_rl_eval_end` hooks."""
        while self._unconcluded:
            result, scores, taken = self._unconcluded.pop(0)
            if self._board is not None and self._monitors is not None:
                self._judge(self._board, self._monitors, result, scores, taken)
                if refresh_last:
                    self._monitors.refresh_last()
            self._call_hooks(result)

    def _call_hooks(self, result: EvalResult) -> None:
        trainer = self._trainer
        try:
            for callback in trainer.callbacks:
                if hasattr(callback, "on_rl_eval_end"):
                    callback.on_rl_eval_end(trainer, trainer.lightning_module, result)
            if hasattr(trainer.lightning_module, "on_rl_eval_end"):
                trainer.lightning_module.on_rl_eval_end(result)
        except Exception as error:
            self.raised_by_a_hook = error
            raise

    def _judge(
        self,
        board: Scoreboard,
        monitors: Monitors,
        result: EvalResult,
        scores: dict[str, torch.Tensor],
        taken: TakenAt,
    ) -> None:
        metrics = {name: value for name, value in result.metrics.items() if name != "duration_s"}
        board.add({"step": taken.counter, "global_step": taken.trainer.global_step, "metrics": metrics}, monitors.modes)
        self.reports.log_best(board.summary())

        def our_state(callback_states: dict[str, Any]) -> None:
            key = state_key(self._config.prefix)
            callback_states[key] = {
                **callback_states[key],
                **board.state(),
                **(taken.scored.sample if taken.scored else {}),
                "owed": False,
                "pending": [],
                "clips": taken.clips,
            }

        monitors.judge(scores, taken.trainer, our_state)

    def fail(self, error: EvalError, taken: TakenAt) -> None:
        """Log a failed evaluation. Raises if none has succeeded yet, or if too many in a row have failed."""
        if self.result is None:
            raise error
        self._failures += 1
        self._announce({"failed": 1.0}, None, taken)
        if self._failures >= FAILURES_IN_A_ROW:
            raise EvalError(f"{self._failures} evaluations in a row have failed. The last: {error}") from error
        if self._trainer.is_global_zero:
            _log.error("The evaluation at step %d failed, and training goes on.", taken.counter, exc_info=error)

    def finish(self) -> None:
        if self._monitors is not None:
            self._monitors.refresh_last()
        self.reports.finish()

    def _announce(
        self, metrics: dict[str, float], result: EvalResult | None, taken: TakenAt
    ) -> dict[str, torch.Tensor]:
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
