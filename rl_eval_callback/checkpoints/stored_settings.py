"""Settings as a checkpoint holds them: builtins, with a function as its import path, and arrays and paths tagged."""

from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rl_eval_callback.checkpoints.trust import is_same_path, texts
from rl_eval_callback.settings.parsers import plain
from rl_eval_callback.settings.table import TABLE
from rl_eval_callback.support.foreign import is_lightnings

_ARRAY = "__array__"
_PATH = "__path__"


def written(name: str, value: Any) -> Any:
    """A setting in its stored form, or as it is if it has none.

    An episode metric without one becomes None, so that the others are kept.
    """
    if name == "tasks":
        return {task: {key: written(key, each) for key, each in table.items()} for task, table in value.items()}
    if name == "episode_metrics":
        return {key: _function_name(each) for key, each in value.items()}
    if TABLE[name].may_be_function and (path := _import_path(value)):
        return path
    return _tagged(plain(value)) if TABLE[name].may_hold_arrays else value


def read(value: Any) -> Any:
    """A stored value with its arrays and paths back."""
    if type(value) is dict and value.keys() == {_ARRAY, "dtype"}:
        return np.array(value[_ARRAY], str(value["dtype"]))[()]
    if type(value) is dict and value.keys() == {_PATH}:
        return Path(value[_PATH])
    return _within(read, value)


def is_builtin(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_builtin, value))
    if type(value) is dict:
        return is_builtin(list(value)) and is_builtin(list(value.values()))
    return type(value) in (bool, int, float, str, type(None))


def _tagged(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {_ARRAY: value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, Path):
        return {_PATH: str(value)}
    return _within(_tagged, value)


def _within(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _import_path(value: Any) -> str | None:
    if isinstance(value, EnvSpec):
        return value.id if gym.registry.get(value.id) == value else None
    name = getattr(value, "__qualname__", "<")
    return f"{value.__module__}:{name}" if "<" not in name and isinstance(value, type | FunctionType) else None


def _function_name(value: Any) -> str | None:
    if isinstance(value, MethodType) and is_lightnings(value.__self__, "LightningModule"):
        return value.__name__
    return value if isinstance(value, str) else _import_path(value)


def is_in_the_script(value: object) -> bool:
    """Whether a stored setting names a function of `__main__`, which is another program when it is read."""
    return any(text.startswith("__main__:") for _, text in texts(value))


def is_unnamed(settings: Mapping[str, Any], name: str) -> bool:
    """Whether the stored settings lack a usable value for this one, so that whoever opens them must give it."""
    return name in settings.get("unstored", ()) or is_in_the_script(settings.get(name))


def are_same(name: str, one: Any, other: Any) -> bool:
    """Whether two stored values of a setting are the same. An env's id may come with the module that registers it."""
    if not isinstance(one, str) or not isinstance(other, str):
        return bool((one or None) == (other or None))
    ids = {each.rpartition(":")[2] for each in (one, other)}
    is_one_id = name == "env" and len(ids) == 1 and (":" not in one or ":" not in other or ids <= gym.registry.keys())
    return is_one_id or is_same_path(one, other)
