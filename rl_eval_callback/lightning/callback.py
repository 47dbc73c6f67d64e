"""The Lightning callback. Its hooks are thin; `Session` does the work."""

import pickle
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.utilities import rank_zero_info

from rl_eval_callback import checkpoints
from rl_eval_callback.lightning import config, private, record_keeper, timing
from rl_eval_callback.lightning.opening import how_to_name, refuse_damaged_checkpoint
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.lightning.ranks import refuse_sharding
from rl_eval_callback.lightning.scoring import Scoring
from rl_eval_callback.lightning.session import Session
from rl_eval_callback.results import EvalResult
from rl_eval_callback.settings.declaring import documents
from rl_eval_callback.settings.table import TABLE
from rl_eval_callback.support.walking.structure import Structure
from rl_eval_callback.workers import pickling

Count = int | float | str
"""A whole number, also as YAML reads `1e4`."""


# The two namespaces' classes are unrelated, and each Trainer and CLI checks for its own.
@documents(TABLE)
class RLEvalCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Evaluates the module's policy on an env of its own while it trains, and logs `<prefix>/*`.

    A setting that is not passed is read from the module's hparams: `<prefix>_<name>`, or `<name>` in a mapping
    called `<prefix>`.

    Args:
        prefix: Of the metrics and the hparams. Each callback of a Trainer needs its own.
    """

    def __init__(
        self,
        env: Any = None,
        *,
        policy: str | Callable[..., Any] | None = None,
        normalizer: Any = None,
        every_n_steps: Count | None = None,
        every_n_epochs: Count | None = None,
        step_counter: str | Callable[..., Any] | None = None,
        during_validation: bool | None = None,
        start_after: Count | None = None,
        background: bool | None = None,
        prefix: str = "eval",
        env_kwargs: dict[str, Any] | None = None,
        num_episodes: Count | None = None,
        num_envs: Count | None = None,
        seed: Count | None = None,
        max_episode_steps: Count | None = None,
        deterministic: bool | None = None,
        epsilon: float | str | None = None,
        batched: bool | None = None,
        clip_actions: bool | None = None,
        n_obs_steps: Count | None = None,
        n_action_steps: Count | None = None,
        tasks: dict[str, Any] | list[str] | None = None,
        reset_options: dict[str, Any] | list[Any] | str | Callable[..., Any] | None = None,
        keep_envs: bool | None = None,
        episode_metrics: dict[str, Any] | None = None,
        success: str | Callable[..., Any] | None = None,
        stop_on_success: bool | None = None,
        skip_checks: list[str] | str | None = None,
        info_keys: list[str] | dict[str, str] | str | None = None,
        num_workers: Count | None = None,
        policy_in_workers: bool | None = None,
        backend: str | None = None,
        worker_timeout: Count | None = None,
        num_videos: Count | None = None,
        trajectories: bool | None = None,
        **unknown: Any,
    ) -> None:
        arguments = locals()
        self._passed = config.parse({name: arguments[name] for name in config.PARSERS} | unknown)
        self.prefix = config.parse_prefix(prefix)
        self._session: Session | None = None
        self._scoring: Scoring | None = None
        self._is_fitting = False

    @property
    def result(self) -> EvalResult | None:
        """The latest evaluation in this process, of `fit`, `validate` or `test`."""
        if self._scoring is not None:
            return self._scoring.result
        return self._session.backlog.publisher.result if self._session and self._session.backlog else None

    @property
    def state_key(self) -> str:
        return checkpoints.state_key(self.prefix)

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if stage != "predict":
            refuse_sharding(trainer.strategy)
        record_keeper.note_savers_without_a_folder(trainer)
        if stage == "predict":
            return
        private.check(trainer)
        resolved = config.Config.resolve(self.prefix, self._passed, pl_module.hparams)
        session = self._session if self._session and self._session.module is pl_module else None
        if self._is_fitting:
            earlier = session if session and session.trainer is trainer else None
            self._session, self._scoring = Session(trainer, pl_module, resolved, earlier), None
            timing.BeforeHook(pl_module, "on_load_checkpoint", self._session.resuming.begin)
        else:
            latest = self._scoring or session
            known = None if latest is None else latest.known
            self._scoring = Scoring(trainer, pl_module, resolved, known, held_out=stage == "test")
        timing.move_behind_other_callbacks(trainer, self)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Restore a resumed policy now. The first batch comes before `on_train_start`, and may already step an env."""
        assert self._session is not None
        timing.remove_stand_ins(pl_module, "on_load_checkpoint")
        refuse_damaged_checkpoint(trainer)
        timing.AfterHook(pl_module, "on_fit_start", self._session.resuming.after_fit_start)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        assert self._session is not None
        self._late_batch_end = timing.overrides(pl_module, "on_train_batch_end")
        self._late_epoch_end = timing.overrides(pl_module, "on_train_epoch_end") or bool(timing.averagers(trainer))
        timing.AfterHook(pl_module, "on_train_start", partial(self._start, self._session))

    def _start(self, session: Session) -> None:
        if unnamed := session.config.unnamed(has_env_statistics=session.view.env_statistics() is not None):
            rank_zero_info(how_to_name(unnamed))
        session.start()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        session = self._session
        assert session is not None
        if self._late_epoch_end and private.is_last_batch(trainer):
            return
        if self._late_batch_end:
            timing.AfterHook(pl_module, "on_train_batch_end", partial(session.guarded, session.after_batch))
        else:
            session.guarded(session.after_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        assert self._session is not None
        timing.AfterHook(pl_module, "on_train_epoch_end", partial(self._session.guarded, self._session.after_epoch))

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        assert self._session is not None
        # By now `WeightAveraging` has put its average in place of training's weights.
        guarded = partial(self._session.guarded, has_trainings_weights=not timing.averagers(trainer))
        timing.AfterHook(pl_module, "on_train_end", partial(guarded, self._session.end))
        # The module may close its envs in its own hook, and statistics in subprocesses go with them.
        guarded(self._session.view.hold_env_statistics)

    # Other callbacks and the module swap averaged weights in by the start of the epoch, and out by the end of the loop.

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._scoring is not None:
            timing.AfterHook(pl_module, "on_validation_epoch_start", self._scoring.play)
        elif self._session is not None and self._session.plays_in_this_validation():
            play = partial(self._session.guarded, self._session.in_validation, may_wait=True)
            timing.AfterHook(pl_module, "on_validation_epoch_start", play)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._scoring is not None:
            self._scoring.add_to_results()
        elif self._session is not None and self._session.plays_in_this_validation():
            settle = partial(self._session.guarded, self._session.after_validation)
            timing.AfterHook(pl_module, "on_validation_end", settle)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        assert self._scoring is not None
        timing.AfterHook(pl_module, "on_test_epoch_start", self._scoring.play)

    def on_test_end(self, trainer: Trainer, pl_module: Module) -> None:
        assert self._scoring is not None
        self._scoring.add_to_results()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        timing.remove_stand_ins(pl_module)
        if self._session is not None and self._is_fitting:
            self._session.close(exception)

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if self._session is not None and self._is_fitting:
            self._session.close()

    def state_dict(self) -> dict[str, Any]:
        session = self._session
        if session is None:
            return {}
        stored = {"format": checkpoints.FORMAT, "prefix": self.prefix, "settings": session.config.stored()}
        return stored | session.progress() | session.stored.for_checkpoint()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if reader := self._session if self._is_fitting else self._scoring:
            reader.resume(checkpoints.migrated(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        """Keep only the settings, in a form that pickles. `ddp_spawn` needs that, and settings are often lambdas."""
        passed = _picklable(self._passed)
        return {"_passed": passed, "prefix": self.prefix, "_session": None, "_scoring": None, "_is_fitting": False}


class _ByValue:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickling.dumps(self._function),)


def _picklable(value: Any) -> Any:
    if type(value) is dict:
        return {key: _picklable(item) for key, item in value.items()}
    return _ByValue(value) if _needs_cloudpickle(value) else value


def _needs_cloudpickle(value: Any) -> bool:
    """Whether it is a lambda or a local function. One that holds a model is not, since that copy would never train."""
    function = value.func if isinstance(value, partial) else value
    return isinstance(function, FunctionType) and "<" in function.__qualname__ and not Structure({"": value}).modules
