"""Record what training does between an observation and the next `env.step`. The comparisons read only that record."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rl_eval_callback.checks.recording.between_layers import BetweenLayers
from rl_eval_callback.checks.recording.inputs import Call, FirstInputs
from rl_eval_callback.checks.recording.noiseless import Exit, Noiseless
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import uncompiled
from rl_eval_callback.support.trees import Array, Tree


class Expected(NamedTuple):
    """What we would make of one of training's observations."""

    inputs: Mapping[nn.Module, Array]
    """What each module is given, up to the first that has weights. Empty if that cannot be compared."""
    action: Array | None
    """Our action; None if it does not follow from that observation alone."""
    outputs: Mapping[nn.Module, torch.Tensor] = {}
    """What each layer gave last."""
    last_layers: frozenset[nn.Module] = frozenset()
    """The layers that the action is computed from, if that was asked for and could be followed."""


class Record(NamedTuple):
    """One of training's steps."""

    action: Tree
    calls: list[Call]
    """The calls of the policy's first layers that have as many values as one step has."""
    acting_calls: list[Call]
    """The calls among those that may have led to the action."""
    exits: list[Exit]
    """The tensors that may have become the action."""


class Recorder(BetweenLayers[Noiseless]):
    """Records one of training's steps at a time. It keeps only calls of the same size as ours, and so no minibatch."""

    def __init__(
        self, ours: Expected, module: nn.Module, compiled: list[nn.Module] | None, is_training: Callable[[], bool]
    ) -> None:
        super().__init__(is_training)
        self.inputs = FirstInputs(ours.inputs, module, compiled)
        self.can_follow = bool(ours.inputs) and compiled is None
        """Whether torch calls can be followed. Under a function mode, compiled code would be compiled again."""
        self.is_on = False
        self._output_sizes = {layer: output.numel() for layer, output in ours.outputs.items()}
        self._action_size = 0 if ours.action is None else ours.action.size
        self._follows = False

    def begin_step(self, follows_outputs: bool, follows_observation: bool) -> None:
        """Start recording, after training's env has given an observation.

        Torch calls are followed from the observation on, or only from the layers' outputs on. The second is cheaper,
        since it skips an update that comes before the action.
        """
        self.stop()
        if self.inputs.is_deaf:
            return
        self.is_on, self._follows = True, self.can_follow and (follows_outputs or follows_observation)
        if self.inputs.wrappers is None:
            self.begin(Noiseless(self._action_size, hears_every_draw=True) if follows_observation else None)
            self._hooks.enter_context(register_optimizer_step_post_hook(self._on_update))
        for wrapper in self.inputs.wrappers or ():
            self._hooks.enter_context(wrapper.register_forward_pre_hook(_Hook(self._before_compiled)))

    def end_step(self, action: Tree) -> Record:
        """Stop following, when training sends its action, and return the record of the step."""
        follower, self._follows = self.follower, False
        self.forget()
        if follower is not None and isinstance(action, torch.Tensor):
            follower.note_exit(action)
        return Record(action, list(self.inputs.heard), self.inputs.acting_calls(), follower.exits if follower else [])

    def end_batch(self) -> None:
        """Stop following at the end of a training batch, unless an observation is being followed into the next."""
        if self.follower is not None and not self.follower.hears_every_draw:
            self.forget()

    def stop(self) -> None:
        """Remove all hooks until the next step begins."""
        self.close()
        self.inputs.clear()
        self.is_on = False

    def on_call(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.inputs.add(module, arguments, self._without_noise)

    def on_output(self, layer: nn.Module, output: object) -> None:
        values = trees.first_leaf(output) if self._follows else None
        if isinstance(values, torch.Tensor) and values.numel() == self._output_sizes.get(layer):
            self.follower = self.follower or Noiseless(self._action_size)
            with suppress(RuntimeError):  # Inside `vmap`, a tensor has no values.
                self.follower.start_from(layer, values)

    def _without_noise(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor as it would be without training's noise; None if that is not known."""
        if self.follower is None or not self.follower.hears_every_draw:
            return tensor
        quiet = self.follower.quiet_of(tensor)
        return None if quiet is None else quiet.values[-1]

    def _before_compiled(self, wrapper: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self._hears() and self._is_wanted():
            self.on_call(uncompiled(wrapper), arguments)

    def _on_update(self, *_: object) -> None:
        if self._hears():
            self.inputs.optimizer_steps += 1


class _Hook:
    """A forward hook that does nothing in a copy or a pickle of its module."""

    def __init__(self, listen: Callable[..., None] | None = None) -> None:
        self._listen = listen

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self._listen is not None:
            self._listen(module, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
