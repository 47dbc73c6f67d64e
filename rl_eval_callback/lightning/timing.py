"""See the weights that a checkpoint of this step would hold.

Lightning calls a callback before the module's own hook, and before the callbacks that are listed later. Those are
where moving averages and normalizers get updated.
"""

from collections.abc import Callable
from typing import Any

from rl_eval_callback.lightning import private
from rl_eval_callback.lightning.private import Module, Trainer
from rl_eval_callback.support.foreign import is_lightnings, overrides_hook


def move_behind_other_callbacks(trainer: Trainer, callback: Any) -> None:
    """Move ours behind all but the checkpoint callbacks. The list is replaced, since Lightning iterates over it."""
    others = [each for each in trainer.callbacks if each is not callback]
    savers = [each for each in others if is_lightnings(each, "Checkpoint")]
    trainer.callbacks = [*(each for each in others if not is_lightnings(each, "Checkpoint")), callback, *savers]


def overrides(module: Module, hook: str) -> bool:
    return overrides_hook(type(module), hook) or hook in vars(module)


class AfterHook:
    """Stands in for one call of a hook of the module, and runs `action` when that has returned."""

    __slots__ = ("_action", "_before", "_hook", "_module")

    def __init__(self, module: Module, hook: str, action: Callable[..., None]) -> None:
        self._module, self._hook, self._action = module, hook, action
        attributes = module.__dict__
        self._before = attributes.get(hook)
        attributes[hook] = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.remove()
        result = getattr(self._module, self._hook)(*arguments, **keywords)
        self._action()
        return result

    def remove(self) -> None:
        if self._before is None:
            del self._module.__dict__[self._hook]
        else:
            self._module.__dict__[self._hook] = self._before

    def __reduce__(self) -> tuple[Any, ...]:
        """Give the plain hook to a copy of the module that is made meanwhile."""
        return getattr, (self._module, self._hook)


class BeforeHook(AfterHook):
    """Stands in for one call of a hook of the module, and runs `action` first, with the hook's arguments."""

    __slots__ = ()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.remove()
        self._action(*arguments, **keywords)
        return getattr(self._module, self._hook)(*arguments, **keywords)


def remove_stand_ins(module: Module, *hooks: str) -> None:
    """Give the module these hooks back, or by default all."""
    for hook in hooks or list(vars(module)):
        while isinstance(stand_in := vars(module).get(hook), AfterHook):
            stand_in.remove()


def savers_of(trainer: Trainer) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_lightnings(callback, "ModelCheckpoint")]


def averagers(trainer: Trainer) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_lightnings(callback, "WeightAveraging")]


def awaits_first_average(trainer: Trainer) -> bool:
    """Whether a `WeightAveraging` has no average yet. It then swaps in and saves the untrained weights."""
    return any(private.averaged_models(averager) == 0 for averager in averagers(trainer))
