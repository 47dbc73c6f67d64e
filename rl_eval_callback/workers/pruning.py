"""What a snapshot leaves out, and what stands in its place."""

import math
from collections import deque
from collections.abc import Set
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NoReturn

import gymnasium as gym
from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import can_be_looked_at, has_library_class, is_a, is_env
from rl_eval_callback.support.trees import ARRAYS, is_lazy
from rl_eval_callback.support.walking.structure import (
    ATOMS,
    MODULE_INTERNALS,
    Structure,
    has_library_behaviour,
    is_outside,
)

LARGEST_LIGHT_ARRAY, LONGEST_LIGHT_CONTAINER = 2**14, 256


class LeftOut:
    """Fails loudly if it is used after all."""

    def __init__(self, name: str, length: int | None = None) -> None:
        self._left_out, self._length = name, length

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise EvalError(
            f"The policy uses {self._left_out}, which was not copied to the process that plays it. Keep what it needs "
            "in an attribute that its code names, or evaluate in-process."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `inspect` and `pickle` ask for these.
            raise AttributeError(name)
        self._refuse()

    def __len__(self) -> int:
        return self._refuse() if self._length is None else self._length

    __call__ = __getitem__ = __iter__ = __bool__ = _refuse


class LeftOutModule(nn.Module):
    def __init__(self, name: str, length: int | None) -> None:
        super().__init__()
        self.forward = LeftOut(name, length)

    def __len__(self) -> int:
        return len(self.forward)  # type: ignore[arg-type]


def is_light(value: Any, depth: int = 3) -> bool:
    """Small plain data, which is cheaper to copy than to reason about."""
    if not can_be_looked_at(value):
        return False
    if isinstance(value, (*ATOMS, PurePath, gym.Space, range, slice)):
        return True
    if isinstance(value, ARRAYS):
        return not is_lazy(value) and math.prod(value.shape) <= LARGEST_LIGHT_ARRAY
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and len(value) <= LONGEST_LIGHT_CONTAINER and all(is_light(item, depth - 1) for item in items)
    plain_object = hasattr(value, "__dict__") and not callable(value) and not is_outside(value)
    own = not has_library_class(value) or is_a(value, "RunningMeanStd", "SimpleNamespace", "Namespace")
    return plain_object and own and is_light(vars(value), depth - 1)


def pruned(holder: Any, state: dict[str, Any], reach: Structure, names: Set[str]) -> dict[str, Any]:
    """The attributes of one of the user's objects, without the heavy ones that the policy's code never names."""

    def kept(name: str, value: Any) -> Any:
        if name in names or value in reach or is_light(value):
            return value
        return LeftOut(f"{type(holder).__name__}.{name}", _length(value) if "len" in names else None)

    if isinstance(holder, nn.Module) and has_library_behaviour(holder):
        return state
    state = {name: value if name in MODULE_INTERNALS else kept(name, value) for name, value in state.items()}
    if isinstance(holder, nn.Module):
        state["_modules"] = {
            name: child
            if child is None or child in reach
            else LeftOutModule(f"{type(holder).__name__}.{name}", _length(child))
            for name, child in holder._modules.items()
        }
        state["_buffers"] = {name: kept(name, value) for name, value in holder._buffers.items()}
    if is_a(holder, "LightningModule"):  # It drops its Trainer from its state, and `global_step` would read 0.
        state |= {name: value for name, value in vars(holder).items() if name in names and state.get(name) is None}
    return state


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None


def without_training_hooks(state: dict[str, Any]) -> dict[str, Any]:
    """Forward hooks are part of the computation, except those of `wandb.watch`."""
    for name, hooks in state.items():
        if name in MODULE_INTERNALS and name.endswith("_hooks") and hooks:
            kept = hooks.items() if name.startswith("_forward") else ()
            state[name] = type(hooks)((key, hook) for key, hook in kept if not _is_wandbs(hook))
    return state


def _is_wandbs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("wandb")


def stand_in(outsider: Any, names: Set[str], depth: int = 2) -> Any:
    """For an env or a Trainer: the small values that the policy's code names, such as a space or a counter."""
    values = {}
    for name in names:
        try:
            value = None if name.startswith("_") else getattr(outsider, name)
        except Exception:  # Most names belong to other objects, and a property may raise anything.
            continue
        if is_env(value) and depth:
            values[name] = stand_in(value, names, depth - 1)
        elif name == "envs" and isinstance(value, list) and depth:
            values[name] = [stand_in(member, names, depth - 1) for member in value]
        elif name == "datamodule" or (is_light(value) and not name.startswith("_")):
            values[name] = value
    if is_env(outsider):
        values |= dict.fromkeys(("reset", "step"), LeftOut("training's env"))
    return SimpleNamespace(**values)
