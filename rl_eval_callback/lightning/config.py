"""The callback's settings: what was passed, and the rest from the module's hparams."""

import re
import warnings
from argparse import Namespace
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any, Self

from rl_eval_callback import settings
from rl_eval_callback.checkpoints import stored_settings
from rl_eval_callback.errors import EvalError
from rl_eval_callback.settings import Settings, parsers
from rl_eval_callback.settings.parsers import is_unset, suggest_setting
from rl_eval_callback.settings.selectors import imported
from rl_eval_callback.settings.table import DEFAULT_INTERVAL, TABLE, OfTheCallback

PARSERS = {name: setting.parser for name, setting in TABLE.items()}
_INTERVALS = {"every_n_steps", "every_n_epochs"}


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    parsed = parsers.parse(given, PARSERS)
    if parsed.keys() >= _INTERVALS:
        raise EvalError("`every_n_steps` and `every_n_epochs` are both set. Keep one.")
    if parsed.get("during_validation") and (intervals := parsed.keys() & _INTERVALS):
        raise EvalError(
            f"`during_validation` and `{intervals.pop()}` are both set. Keep one; the Trainer's `val_check_interval` "
            "says how often it validates."
        )
    return parsed


def parse_prefix(prefix: Any) -> str:
    if not isinstance(prefix, str) or not prefix.strip(" /"):
        raise EvalError(f"`prefix` must be a name such as 'eval', not {prefix!r}.")
    return prefix.strip(" /")


def hparam_stem(prefix: str) -> str:
    return re.sub(r"\W", "_", prefix)


@dataclass(frozen=True)
class Config(OfTheCallback):
    """All settings of one callback, parsed. Those that `evaluate` has too are in `settings`."""

    prefix: str
    settings: Settings

    @classmethod
    def resolve(cls, prefix: str, passed: Mapping[str, Any], hparams: Any) -> Self:
        """Combine what was passed with the module's hparams. What was passed wins."""
        stem = hparam_stem(prefix)
        has_schedule = passed.keys() & _INTERVALS or passed.get("during_validation")
        overridden = passed.keys() | ({*_INTERVALS, "during_validation"} if has_schedule else set())
        values = parse(read_hparams(stem, hparams, overridden)) | dict(passed)
        if "env" not in values and not values.get("tasks"):
            raise EvalError(
                f"There is no env to evaluate on. Pass an id or a factory to RLEvalCallback, or save an hparam "
                f"`{stem}_env` with `self.save_hyperparameters()`."
            )
        if not values.keys() & _INTERVALS and not values.get("during_validation"):
            values["every_n_steps"] = DEFAULT_INTERVAL
        values |= {name: imported(name, values[name]) for name in values.keys() & {"policy", "normalizer"}}
        if values.get("background"):
            values["num_workers"] = values.get("num_workers") or 1
            if not values.setdefault("policy_in_workers", True):
                raise EvalError("`background` plays a copy of the policy, so it needs `policy_in_workers=True`.")
        return cls(
            prefix, Settings.parse({name: values.pop(name) for name in settings.PARSERS if name in values}), **values
        )

    def stored(self) -> dict[str, Any]:
        """The settings as builtins. What cannot be written down is None, and its name is listed under `unstored`."""
        values = {name: stored_settings.written(name, value) for name, value in self._values().items()}
        unstored = [name for name, value in values.items() if not stored_settings.is_builtin(value)]
        return {name: None if name in unstored else value for name, value in values.items()} | {"unstored": unstored}

    def unnamed(self, has_env_statistics: bool) -> list[str]:
        """The settings that a checkpoint cannot name for `rl-eval`. An env's statistics stand in for the env."""
        stored = self.stored()
        lost = [name for name in PARSERS if stored_settings.is_unnamed(stored, name)]
        lost += ["episode_metrics"] if None in (stored["episode_metrics"] or {}).values() else []
        needed = (name for name in lost if TABLE[name].flag and not (name == "normalizer" and has_env_statistics))
        return list(dict.fromkeys(needed))

    def hyperparameters(self, rows: int) -> dict[str, Any]:
        """The settings as the loggers get them."""
        stored = {**self.stored(), "num_envs": rows}
        described = {name: _describe(self._values()[name]) for name in stored.pop("unstored")}
        return {f"{hparam_stem(self.prefix)}_{name}": value for name, value in (stored | described).items()}

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self.settings if name in settings.PARSERS else self, name) for name in PARSERS}


def settings_table(stem: str, hparams: Any) -> Mapping[Any, Any]:
    """The hparams; or, if none is ours and just one is a mapping, as Hydra's `cfg` is, that mapping."""
    flat = _as_mapping(hparams)
    ours = {stem, *(f"{stem}{joint}{name}" for joint in "_." for name in PARSERS)}
    if not ours.isdisjoint(map(str, flat)):
        return flat
    tables = [table for key in flat if (table := _as_mapping(flat.get(key)))]
    return ChainMap(flat, tables[0]) if len(tables) == 1 else flat  # type: ignore[arg-type]


def read_hparams(stem: str, hparams: Any, overridden: set[str]) -> dict[str, Any]:
    """Find our settings among the hparams, except the `overridden` ones, and warn of keys that look misspelt."""
    flat = settings_table(stem, hparams)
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


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return repr({key: each if stored_settings.is_builtin(each) else _describe(each) for key, each in value.items()})
    return str(getattr(value, "__qualname__", type(value).__name__))
