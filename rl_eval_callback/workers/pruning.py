"""What stands in a snapshot for the things that it leaves out."""

from collections.abc import Set
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import is_a, is_env, package_of
from rl_eval_callback.support.walking.kinds import MODULE_INTERNALS
from rl_eval_callback.support.walking.pruning import is_light, is_taken_along, length_of
from rl_eval_callback.support.walking.reach import Reach


class LeftOut:
    """Stands in for something that was not copied, and raises `EvalError` if it is used after all."""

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


def pruned(holder: Any, state: dict[str, Any], reach: Reach) -> dict[str, Any]:
    """The attributes of one of the user's objects, without the heavy ones that the policy's code never names."""

    def kept(name: str, value: Any) -> Any:
        if is_taken_along(name, value, reach):
            return value
        return LeftOut(f"{type(holder).__name__}.{name}", length_of(value) if "len" in reach.names else None)

    state = {name: value if name in MODULE_INTERNALS else kept(name, value) for name, value in state.items()}
    if isinstance(holder, nn.Module):
        state["_modules"] = {
            name: child
            if child is None or child in reach
            else LeftOutModule(f"{type(holder).__name__}.{name}", length_of(child))
            for name, child in holder._modules.items()
        }
        state["_buffers"] = {name: kept(name, value) for name, value in holder._buffers.items()}
    if is_a(holder, "LightningModule"):  # It drops its Trainer from its state, and `global_step` would read 0.
        state |= {
            name: value
            for name, value in vars(holder).copy().items()
            if name in reach.names and state.get(name) is None
        }
    return state


def without_training_hooks(state: dict[str, Any]) -> dict[str, Any]:
    """A module's state with only its forward hooks, which are part of the computation, less those of `wandb.watch`."""
    state = dict(state)
    for name, hooks in state.items():
        if name in MODULE_INTERNALS and name.endswith("_hooks") and hooks:
            kept = hooks.items() if name.startswith("_forward") else ()
            state[name] = type(hooks)((key, hook) for key, hook in kept if package_of(hook) != "wandb")
    return state


def stand_in(outsider: Any, names: Set[str], depth: int = 2) -> Any:
    """A stand-in for an env or a Trainer, with the small values that the policy's code names, such as a space."""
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
