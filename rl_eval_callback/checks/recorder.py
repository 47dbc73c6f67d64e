"""Record what training makes of its layers' outputs on their way to `env.step`."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from rl_eval_callback.checks.noiseless import Exit, Noiseless, is_capturing
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree
from rl_eval_callback.support.walking.kinds import is_plain_layer


class Recorder:
    """Of one step at a time. It begins at a layer that gives as many values as in our call, so never in an update."""

    def __init__(self, sizes: Mapping[nn.Module, int], action_size: int, is_training: Callable[[], bool]) -> None:
        """`sizes` holds how many values each of the policy's layers gives for one step."""
        self._sizes, self._action_size, self._is_training = sizes, action_size, is_training
        self._thread, self._hooks = threading.get_ident(), ExitStack()
        self._mode: Noiseless | None = None
        self._running: nn.Module | None = None
        """The outermost layer that is being called."""

    def begin(self) -> None:
        self.end()
        hooks = nn.modules.module
        self._hooks.enter_context(hooks.register_module_forward_pre_hook(self._before))
        self._hooks.enter_context(hooks.register_module_forward_hook(self._after, always_call=True))

    def end(self, action: Tree = None) -> list[Exit]:
        """Gives the tensors that may have become the action."""
        mode = self._mode
        self.forget()
        self._hooks.close()
        if mode is not None and isinstance(action, torch.Tensor):
            mode.note_exit(action)
        return mode.exits if mode else []

    def forget(self) -> None:
        self._switch(on=False)
        self._mode = self._running = None

    def _before(self, module: nn.Module, arguments: object) -> None:
        if self._hears() and self._running is None and is_layer(module):
            # Under any mode, attention leaves its fused kernel, which would change training's bits.
            self._running = module
            self._switch(on=False)

    def _after(self, module: nn.Module, arguments: object, output: object) -> None:
        if not self._hears() or module is not self._running:
            return
        self._running, values = None, trees.first_leaf(output)
        if not self._is_training() or is_capturing():
            self._mode = None
        elif isinstance(values, torch.Tensor) and values.numel() == self._sizes.get(module):
            self._mode = self._mode or Noiseless(self._action_size)
            with suppress(RuntimeError):  # Inside `vmap`, a tensor has no values.
                self._mode.start_from(module, values)
        self._switch(on=True)

    def _hears(self) -> bool:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return False
        return not (self._mode and self._mode.is_in_call)

    def _switch(self, on: bool) -> None:
        """Ours goes beneath the user's modes, which may end first. That of `set_default_device` must stay lowest."""
        if self._mode is None:
            return
        stack: list[Any] = _get_current_function_mode_stack()
        others = [each for each in stack if each is not self._mode]
        if on:
            others.insert(bool(others) and hasattr(others[0], "old_device"), self._mode)
        for _ in stack:
            _pop_mode()
        for mode in others:
            _push_mode(mode)


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's own that has weights."""
    cls: type = type(module)
    is_whole = is_plain_layer(cls) and not isinstance(module, nn.Sequential)
    return is_whole and next(module.parameters(), None) is not None
