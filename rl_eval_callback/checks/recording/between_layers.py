"""Observe the torch calls that training makes between its layers, without changing what any of them returns."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from rl_eval_callback.support.walking.kinds import is_plain_layer


class Follower(TorchFunctionMode):
    """A torch function mode that passes each call to `follow`, except while compiling or while it is not wanted."""

    is_in_call = False
    is_wanted: Callable[[], bool] = staticmethod(lambda: True)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not self.is_wanted():
            return function(*args, **(kwargs or {}))
        self.is_in_call = True
        try:
            return self.follow(function, args, kwargs or {})
        finally:
            self.is_in_call = False

    def follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call, and give its result."""
        raise NotImplementedError


F = TypeVar("F", bound=Follower)


class BetweenLayers(Generic[F]):
    """Keeps a `Follower` on outside torch's layers, and off inside, where attention would leave its fused kernel."""

    def __init__(self, is_training: Callable[[], bool]) -> None:
        self._is_training, self._hooks = is_training, ExitStack()
        self._process, self._thread = os.getpid(), threading.get_ident()
        self.follower: F | None = None
        self._running: nn.Module | None = None
        """The outermost layer that is being called."""

    def begin(self, follower: F | None) -> None:
        """Hook all modules, and switch this follower on."""
        self.close()
        # Not on the layers themselves, where copies of the module would take them along.
        hooks = nn.modules.module
        self._hooks.enter_context(hooks.register_module_forward_pre_hook(self._before))
        self._hooks.enter_context(hooks.register_module_forward_hook(self._after, always_call=True))
        self.follower = follower
        self._switch(on=True)

    def forget(self) -> None:
        """Switch the follower off and drop it. The hooks stay."""
        self._switch(on=False)
        self.follower = self._running = None

    def close(self) -> None:
        self.forget()
        self._hooks.close()

    def on_call(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Called before any module runs. The next two are called only for torch's own layers, and not their parts."""

    def on_input(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        pass

    def on_output(self, layer: nn.Module, output: object) -> None:
        pass

    def _before(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not self._hears():
            return
        if self._running is None and is_layer(module):
            self._running = module
            self._switch(on=False)
        if self._is_wanted():
            self.on_call(module, arguments)
            if module is self._running:
                self.on_input(module, arguments)

    def _after(self, module: nn.Module, arguments: object, output: object) -> None:
        if not self._hears() or module is not self._running:
            return
        self._running = None
        if self._is_wanted():
            self.on_output(module, output)
        self._switch(on=True)

    def _is_wanted(self) -> bool:
        """Whether training runs, and in this process. A `DataLoader`'s worker that is forked inherits the mode."""
        return os.getpid() == self._process and self._is_training() and not is_capturing()

    def _hears(self) -> bool:
        """Whether a call is from our thread, and neither being compiled nor made by the follower itself."""
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return False
        return not (self.follower and self.follower.is_in_call)

    def _switch(self, on: bool) -> None:
        """Put the follower on torch's stack of modes, or take it off.

        It goes beneath the user's modes, which may end first. The mode of `set_default_device` must stay lowest.
        """
        if self.follower is None:
            return
        self.follower.is_wanted = self._is_wanted
        stack: list[Any] = _get_current_function_mode_stack()
        others = [each for each in stack if each is not self.follower]
        if on:
            others.insert(bool(others) and hasattr(others[0], "old_device"), self.follower)
        for _ in stack:
            _pop_mode()
        for mode in others:
            _push_mode(mode)


def is_layer(module: nn.Module) -> bool:
    """Whether the module is one of torch's own layers, and has weights."""
    cls: type = type(module)
    is_whole = is_plain_layer(cls) and not isinstance(module, nn.Sequential)
    return is_whole and next(module.parameters(), None) is not None


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. A tensor then has no values yet, and reading one ends the run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
