"""The callback's settings: what was passed, and the rest from the module's hparams."""

import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rl_eval_callback import settings
from rl_eval_callback.errors import EvalError
from rl_eval_callback.settings import Parser, Settings, is_unset, suggest_setting, whole_number

DEFAULT_INTERVAL = 1000
_INTERVALS = {"every_n_steps", "every_n_epochs"}


def _selector(name: str, value: Any) -> Any:
    if isinstance(value, bool | int | float):
        raise EvalError(f"`{name}` must be a name, a function or an object, not {value!r}.")
    return value.strip().removeprefix("self.") if isinstance(value, str) else value


PARSERS: dict[str, Parser] = {
    **dict.fromkeys(("env", "policy", "normalizer", "step_counter"), _selector),
    **dict.fromkeys(sorted(_INTERVALS), partial(whole_number, low=1, high=10**18)),
    "background": settings.flag,
    **settings.PARSERS,
}


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    parsed = settings.parse(given, PARSERS)
    if parsed.keys() >= _INTERVALS:
        raise EvalError("`every_n_steps` and `every_n_epochs` are both set. Keep one.")
    return parsed


def parse_prefix(prefix: Any) -> str:
    if not isinstance(prefix, str) or not prefix.strip(" /"):
        raise EvalError(f"`prefix` must be a name such as 'eval', not {prefix!r}.")
    return prefix.strip(" /")


def hparam_stem(prefix: str) -> str:
    return re.sub(r"\W", "_", prefix)


@dataclass(frozen=True)
class Config:
    prefix: str
    settings: Settings
    env: Any
    policy: Any = None
    normalizer: Any = None
    step_counter: Any = None
    every_n_steps: int | None = None
    every_n_epochs: int | None = None
    background: bool = False

    @classmethod
    def resolve(cls, prefix: str, passed: Mapping[str, Any], hparams: Any) -> Self:
        stem = hparam_stem(prefix)
        overridden = passed.keys() | (_INTERVALS if passed.keys() & _INTERVALS else set())
        values = parse(read_hparams(stem, hparams, overridden)) | dict(passed)
        if "env" not in values:
            raise EvalError(
                f"There is no env to evaluate on. Pass an id or a factory to RLEvalCallback, or save an hparam "
                f"`{stem}_env` with `self.save_hyperparameters()`."
            )
        if not values.keys() & _INTERVALS:
            values["every_n_steps"] = DEFAULT_INTERVAL
        if values.get("background"):
            values["num_workers"] = values.get("num_workers") or 1
        return cls(
            prefix, Settings(**{name: values.pop(name) for name in settings.PARSERS if name in values}), **values
        )

    def stored(self) -> dict[str, Any]:
        """As builtins. What cannot be written down is None, and its name is listed under `unstored`."""
        values = {name: getattr(self, name) for name in PARSERS if name not in settings.PARSERS} | vars(self.settings)
        values["env"] = _name_of(self.env) or self.env
        unstored = [name for name, value in values.items() if not _is_builtin(value)]
        return {name: None if name in unstored else value for name, value in values.items()} | {"unstored": unstored}

    def hyperparameters(self, rows: int) -> dict[str, Any]:
        stored = {**self.stored(), "num_envs": rows}
        values, unstored = vars(self) | vars(self.settings), stored.pop("unstored")
        described = {name: _describe(values[name]) for name in unstored}
        return {f"{hparam_stem(self.prefix)}_{name}": value for name, value in (stored | described).items()}


def read_hparams(stem: str, hparams: Any, overridden: set[str]) -> dict[str, Any]:
    flat = _as_mapping(hparams)
    spellings = [
        (key, key[len(stem) + 1 :], flat) for key in map(str, flat) if key.startswith((f"{stem}_", f"{stem}."))
    ]
    nested = _as_mapping(flat.get(stem))
    spellings += [(key, str(key), nested) for key in nested]
    spellings += [
        (key, "", flat) for key in flat if "eval" in str(key) and not str(key).startswith(stem) and stem == "eval"
    ]
    found: dict[str, Any] = {}
    strangers = []
    for key, name, table in spellings:
        if name not in PARSERS:
            strangers.append((key if table is flat else f"{stem}.{key}", name))
        elif name not in overridden and not is_unset(value := table[key]):
            value = _as_mapping(value) if isinstance(value, Namespace) else value
            if name in found and PARSERS[name](name, found[name]) != PARSERS[name](name, value):
                raise EvalError(f"The hparams set `{name}` twice, to {found[name]!r} and to {value!r}. Keep one.")
            found[name] = value
    # Only a warning: the module may use these itself.
    unset = PARSERS.keys() - overridden - found.keys()
    for key, name in strangers:
        hints = (suggest_setting(each, unset, cutoff=0.8) for each in (name, key, f"eval_{name}"))
        if hint := next(filter(None, hints), None):
            warnings.warn(
                f"RLEvalCallback does not read the hparam {key!r}.{hint} It reads `{stem}_<setting>`.", stacklevel=1
            )
    return found


def _as_mapping(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return vars(value) if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value) else {}


def _name_of(env: Any) -> str | None:
    if isinstance(env, EnvSpec):
        return env.id if gym.registry.get(env.id) == env else None
    name = getattr(env, "__qualname__", "<")
    return f"{env.__module__}:{name}" if "<" not in name and isinstance(env, type | FunctionType) else None


def _is_builtin(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_builtin, value))
    if type(value) is dict:
        return _is_builtin(list(value)) and _is_builtin(list(value.values()))
    return type(value) in (bool, int, float, str, type(None))


def _describe(value: Any) -> str:
    return repr(value) if isinstance(value, dict) else str(getattr(value, "__qualname__", type(value).__name__))
