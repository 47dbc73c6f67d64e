"""From a checkpoint file and the flags to a module and the settings that score it."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rl_eval_callback.checkpoints import checkpoint_files, stored_settings
from rl_eval_callback.checkpoints.formats import CALLED, stored_states
from rl_eval_callback.checkpoints.learned.target import PARTS, Target
from rl_eval_callback.checkpoints.rebuilding import entries_of, expected_opening, rebuild
from rl_eval_callback.checkpoints.trust import Trust, texts
from rl_eval_callback.cli.configs import UNRESOLVED
from rl_eval_callback.cli.merging import Merger
from rl_eval_callback.cli.ranking import Metric, monitored
from rl_eval_callback.cli.reviving import TRUST_ALL, revived
from rl_eval_callback.cli.runs import chosen_prefix
from rl_eval_callback.cli.vetting import HPARAM_KEYS, hparams_of, vetted
from rl_eval_callback.errors import Checks, EvalError, blamed_on
from rl_eval_callback.lightning import survey, timing
from rl_eval_callback.lightning.config import Config, hparam_stem, parse, read_hparams
from rl_eval_callback.normalizers import stored_statistics
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.rollout.checkpoint_sample import Opening
from rl_eval_callback.settings.selectors import select
from rl_eval_callback.support.foreign import is_env, overrides_hook


@dataclass(frozen=True)
class Loaded:
    """A checkpoint's module, with the settings that score it."""

    module: Any
    config: Config
    step: int
    global_step: int
    monitored: Metric | None
    opening: Opening | None
    """How its first episode began when it was scored."""

    def agent(self) -> Agent:
        agent = survey.agent_of(self.config, self.module)
        agent.training = survey.surveyed(agent, self.config, self.module)
        return agent


@dataclass(frozen=True)
class Loader:
    """Opens checkpoints of one LightningModule class, as the flags say."""

    module_class: Any
    flags: Mapping[str, Any]
    """The settings from the command line, parsed."""
    prefix: str | None
    trust: Trust
    arguments: Mapping[str, Any]
    """Keywords for the module's constructor, which override its hparams."""
    tell: Callable[[str], None]

    def load(self, path: Path) -> Loaded:
        checkpoint = self._read(path)
        states = stored_states(checkpoint)
        prefix = chosen_prefix(self.prefix, states)
        if states and prefix not in states:
            raise EvalError(f"It holds settings for {', '.join(map(repr, states))}. Choose one with `--prefix`.")
        state = self._data(states.get(prefix, {}))
        module = self._build(checkpoint, prefix)
        stored = _stored_settings(state) if state else self._from_hparams(checkpoint, prefix)
        config = Config.resolve(prefix, Merger(self.flags, self.trust, self.tell).merge(stored, module), {})
        target, opening = Target(module, config.policy, config.normalizer), None
        played = replace(config, normalizer=_normalizer(config, module, state.get("normalizer")))
        if state:
            self.trust.check_values([entries_of(state, part) for part in PARTS] + [state["sample"]])
            checks = Checks(config.settings.skip_checks)
            rebuild(state, target, lambda: survey.agent_of(played, module), checks)
            for note in checks.notes.values():
                self.tell(f"{path}: {note}")
            opening = expected_opening(state, config.stored())
        global_step = int(self._data(checkpoint.get("global_step", 0)))
        step = int(state.get("step", global_step))
        return Loaded(module, played, step, global_step, monitored(checkpoint, prefix), opening)

    def _read(self, path: Path) -> dict[str, Any]:
        if self.trust.everything:
            with blamed_on("Unpickling it"), path.open("rb") as file:
                checkpoint_files.refuse_damaged(file)
                checkpoint = torch.load(path, map_location="cpu", weights_only=False)
        else:
            checkpoint = checkpoint_files.read(path, TRUST_ALL)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise EvalError("It is not a Lightning checkpoint: it has no 'state_dict'.")
        return checkpoint

    def _data(self, value: Any) -> Any:
        return value if self.trust.everything else revived(value)

    def _build(self, checkpoint: dict[str, Any], prefix: str) -> Any:
        if not self.trust.everything:
            has_hook = overrides_hook(self.module_class, "on_load_checkpoint")
            checkpoint = vetted(checkpoint, self.trust, prefix, self.flags.get("env"), has_hook)
            if keys := [key for key, text in texts(checkpoint["hyper_parameters"]) if UNRESOLVED in text]:
                self.tell(
                    f"No resolver is run, so the module gets placeholder text for {', '.join(keys)}. Does the policy "
                    f"depend on that? {TRUST_ALL}"
                )
        # Through Lightning's own loader, from a file that holds only what we have built or the user trusts.
        file = io.BytesIO()
        torch.save({**checkpoint, "optimizer_states": []}, file)
        file.seek(0)
        with blamed_on(f"Loading it into {self.module_class.__name__}"):
            try:
                return self.module_class.load_from_checkpoint(
                    file, map_location="cpu", weights_only=False, **self.arguments
                )
            except TypeError as error:
                raise EvalError(
                    f"Its hparams do not build the module. ({error}) Call `self.save_hyperparameters()` in the "
                    "constructor, or give the missing arguments in `--module-kwargs`."
                ) from error
            except RuntimeError as error:
                if "key(s) in state_dict" not in str(error):  # torch has no class of error for this.
                    raise
                raise EvalError(
                    f"Its weights do not fit the module as its constructor leaves it. ({' '.join(str(error).split())}) "
                    "Make in the constructor what `setup` or a first call adds. If the policy needs none of these "
                    "keys, set `self.strict_loading = False` there instead."
                ) from error

    def _from_hparams(self, checkpoint: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        hparams = hparams_of({key: self._data(checkpoint.get(key)) for key in HPARAM_KEYS})
        # These two flags may only point at what is stored.
        return parse(read_hparams(hparam_stem(prefix), hparams, self.flags.keys() - {"env", "tasks"}))


def _normalizer(config: Config, module: Any, stored: Any) -> Any:
    """The stored statistics of an env, or else the selector."""
    named = select("normalizer", config.normalizer, module)
    if stored is not None and stored["kind"] != CALLED and (named is None or is_env(named)):
        return stored_statistics(stored)
    is_stored = stored is not None and stored["kind"] == CALLED
    if named is not None and not is_stored and not _is_restored_by_lightning(named, module):
        raise EvalError(
            f"It does not hold the statistics of {config.normalizer!r}, so they would be blank. The module must "
            "restore them in `on_load_checkpoint`."
        )
    return config.normalizer


def _stored_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = stored_settings.read(state["settings"])
    if stored.get("clip_actions") is None:
        stored["clip_actions"] = bool(state["clips"])
    if state["normalizer"] is not None and state["normalizer"]["kind"] != CALLED:
        # The statistics stand in for the env that held them.
        stored |= {"normalizer": None, "unstored": set(stored.get("unstored", ())) - {"normalizer"}}
    return stored


def _is_restored_by_lightning(normalizer: Any, module: Any) -> bool:
    in_state_dict = isinstance(getattr(normalizer, "__self__", normalizer), torch.nn.Module) and not is_env(normalizer)
    return in_state_dict or timing.overrides(module, "on_load_checkpoint")
