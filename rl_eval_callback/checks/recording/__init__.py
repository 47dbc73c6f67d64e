"""Record what training does between an observation and the next `env.step`. The comparisons read only that record."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from rl_eval_callback.checks.recording.inputs import Call, LayerListener
from rl_eval_callback.checks.recording.noiseless import Exit
from rl_eval_callback.checks.recording.outputs import OutputFollower
from rl_eval_callback.support.trees import Array, Tree


class Expected(NamedTuple):
    """What we would make of one of training's observations."""

    inputs: Mapping[nn.Module, Array]
    """What each module is given, up to the first that has weights. Empty if that cannot be compared."""
    action: Array | None
    """None if it does not follow from that observation alone."""
    outputs: Mapping[nn.Module, torch.Tensor] = {}
    """What each layer gave last."""


class Record(NamedTuple):
    """One of training's steps."""

    action: Tree
    calls: list[Call]
    """Of the policy's first layers, with as many values as one step has."""
    acting_calls: list[Call]
    """Those that may have led to the action."""
    exits: list[Exit]
    """The tensors that may have become the action."""


class Recorder:
    """`ours` says which layers to hear, and how many values they have in one step."""

    def __init__(
        self, ours: Expected, module: nn.Module, compiled: list[nn.Module] | None, is_training: Callable[[], bool]
    ) -> None:
        self.inputs = LayerListener(ours.inputs, module, compiled, is_training)
        sizes = {layer: output.numel() for layer, output in ours.outputs.items()}
        self._outputs = OutputFollower(sizes, 0 if ours.action is None else ours.action.size, is_training)
        self.inputs.without_noise = self._outputs.without_noise
        self.can_follow = bool(ours.inputs) and compiled is None
        """Under a mode, compiled code would be compiled again."""

    def begin_step(self, follows_outputs: bool, follows_observation: bool) -> None:
        self.inputs.switch(on=not self.inputs.is_deaf)
        if self.can_follow and (follows_outputs or follows_observation):
            self._outputs.begin_step(follows_observation)

    def end_step(self, action: Tree) -> Record:
        return Record(action, list(self.inputs.heard), self.inputs.acting_calls(), self._outputs.end_step(action))

    def end_batch(self) -> None:
        self._outputs.end_batch()

    def stop(self) -> None:
        """Until the next step begins, nothing is hooked."""
        self._outputs.close()
        self.inputs.switch(on=False)
