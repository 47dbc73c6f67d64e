"""From a checkpoint file and the flags to a module and the settings that score it."""

import io
import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import torch

from rl_eval_callback import checkpoints
from rl_eval_callback.cli import trust
from rl_eval_callback.errors import EvalError, blamed_on, quote
from rl_eval_callback.foreign import is_env
from rl_eval_callback.lightning import survey, timing
from rl_eval_callback.lightning.config import Config, hparam_stem, parse, read_hparams
from rl_eval_callback.policies.subject import Subject
from rl_eval_callback.selectors import select

# Not how many workers or videos: those belong to the machine and the occasion.
_DECIDE_THE_SCORE = (
    *("env", "env_kwargs", "policy", "normalizer", "num_episodes", "num_envs"),
    *("seed", "max_episode_steps", "deterministic", "info_keys"),
    *("batched", "clip_actions", "skip_checks"),
)
_HPARAM_KEYS = ("hparams", "module_arguments", "hyper_parameters")
"""Lightning reads all three, the later over the earlier."""


@dataclass(frozen=True)
class Loaded:
    module: Any
    config: Config
    step: int
    global_step: int

    def subject(self) -> Subject:
        subject = survey.subject_of(self.config, self.module)
        subject.training = survey.surveyed(subject, self.config, self.module)
        return subject


@dataclass(frozen=True)
class Loader:
    module_class: Any
    flags: Mapping[str, Any]
    """Parsed settings."""
    prefix: str | None
    trusted: Collection[str]
    arguments: Mapping[str, Any]
    """For the module's constructor, over its hparams."""

    def load(self, path: Path) -> Loaded:
        checkpoint = _read(path)
        states = checkpoints.stored_states(checkpoint)
        prefix = self.prefix or (next(iter(states)) if len(states) == 1 else "eval")
        if states and prefix not in states:
            raise EvalError(f"It holds settings for {', '.join(map(repr, states))}. Choose one with `--prefix`.")
        state = states.get(prefix, {})
        module = self._build(checkpoint, prefix)
        stored = dict(state["settings"]) if state else self._from_hparams(checkpoint, prefix)
        if state and stored.get("clip_actions") is None:
            stored["clip_actions"] = bool(state["clips"])
        config = Config.resolve(prefix, self._settings(stored, module, state.get("normalizer")), {})
        config = replace(config, normalizer=self._normalizer(config, module, checkpoint, state.get("normalizer")))
        global_step = int(checkpoint.get("global_step", 0))
        return Loaded(module, config, int(state.get("step", global_step)), global_step)

    def _build(self, checkpoint: dict[str, Any], prefix: str) -> Any:
        hparams = self._without_untrusted_env(_hparams(checkpoint), prefix)
        if not trust.is_trusted(hparams.get("_instantiator"), self.trusted):
            hparams.pop("_instantiator", None)
            hparams.pop("_class_path", None)
        trust.refuse_import_paths(hparams, self.trusted)
        # Through Lightning's own loader, but with only the hparams that we have looked at.
        others = {key: value for key, value in checkpoint.items() if key not in _HPARAM_KEYS}
        file = io.BytesIO()
        torch.save({**others, "hyper_parameters": hparams, "optimizer_states": []}, file)
        file.seek(0)
        with blamed_on(f"Loading it into {self.module_class.__name__}"):
            try:
                return self.module_class.load_from_checkpoint(file, map_location="cpu", **self.arguments)
            except TypeError as error:
                raise EvalError(
                    f"Its hparams do not build the module. ({error}) Call `self.save_hyperparameters()` in the "
                    "constructor, or give the missing arguments in `--module-kwargs`."
                ) from error

    def _without_untrusted_env(self, hparams: dict[str, Any], prefix: str) -> dict[str, Any]:
        """The constructor may build the env that our own hparam names, so `--env` takes its place."""
        stem = hparam_stem(prefix)
        tables = [(hparams, f"{stem}_env"), (hparams, f"{stem}.env")]
        if isinstance(hparams.get(stem), Mapping):
            hparams[stem] = dict(hparams[stem])
            tables.append((hparams[stem], "env"))
        for table, key in tables:
            env = table.get(key)
            if isinstance(env, str) and {".", ":"} & set(env) and not self._may_build(env):
                table[key] = self.flags.get("env") or _refuse_env(env)
        return hparams

    def _may_build(self, env: object) -> bool:
        return env in gym.registry or trust.is_trusted(env, self.trusted)

    def _from_hparams(self, checkpoint: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return parse(read_hparams(hparam_stem(prefix), _hparams(checkpoint), set(self.flags)))

    def _settings(self, stored: Mapping[str, Any], module: Any, normalizer: Any) -> dict[str, Any]:
        needed = [name for name in _DECIDE_THE_SCORE if name not in self.flags]
        if normalizer is not None and normalizer["kind"] != checkpoints.CALLED and "normalizer" in needed:
            needed.remove("normalizer")
        if "env" in self.flags and "env_kwargs" in needed and not _alike(stored.get("env"), self.flags["env"]):
            needed.remove("env_kwargs")
        for name in needed:
            if name in stored.get("unstored", ()):
                raise EvalError(f"Its `{name}` was an object that cannot be stored. Pass `--{name.replace('_', '-')}`.")
        values = parse({name: stored.get(name) for name in needed})
        if "env" in needed and values.get("env") is None:
            raise EvalError("It does not say which env to evaluate on. Pass `--env`.")
        if "env" in needed and not self._may_build(values["env"]):
            _refuse_env(values["env"])
        trust.refuse_import_paths(values.get("env_kwargs"), self.trusted)
        for name in {"policy", "normalizer"} & values.keys():
            trust.check_attribute_path(name, values[name], module)
        return values | dict(self.flags)

    def _normalizer(self, config: Config, module: Any, checkpoint: Mapping[str, Any], stored: Any) -> Any:
        named = select("normalizer", config.normalizer, module) if config.normalizer is not None else None
        if stored is not None and stored["kind"] != checkpoints.CALLED and (named is None or is_env(named)):
            return checkpoints.load_normalizer(checkpoint, config.prefix)
        if stored is not None and stored["kind"] == checkpoints.CALLED:
            checkpoints.restore_normalizer(checkpoint, named, config.prefix)
        elif named is not None and not _is_restored_by_lightning(named, module):
            raise EvalError(
                f"It does not hold the statistics of {config.normalizer!r}, so they would be blank. The module must "
                "restore them in `on_load_checkpoint`."
            )
        return config.normalizer


def _hparams(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for key in _HPARAM_KEYS for name, value in checkpoint.get(key, {}).items()}


def _refuse_env(env: object) -> NoReturn:
    raise EvalError(f"Its env {env!r} is not a registered id. If you trust it, pass `--env {env}`.")


def _is_restored_by_lightning(normalizer: Any, module: Any) -> bool:
    in_state_dict = isinstance(getattr(normalizer, "__self__", normalizer), torch.nn.Module) and not is_env(normalizer)
    return in_state_dict or timing.overrides(module, "on_load_checkpoint")


def _alike(stored_env: Any, env: str) -> bool:
    """Whether the stored `env_kwargs` are meant for the env on the command line: the same id, or a factory again."""
    return stored_env == env or not {str(stored_env), env} & gym.registry.keys()


def _read(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise EvalError(
                f"It holds a Python object ({found[1]}), which is not loaded as data. Keep such objects out of the "
                "hparams, or load it yourself and call `evaluate`."
            ) from error
        raise EvalError(f"It is damaged, or not a checkpoint. ({quote(error).splitlines()[0][:100]})") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise EvalError("It is not a Lightning checkpoint: it has no 'state_dict'.")
    return checkpoint
