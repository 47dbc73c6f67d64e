"""Follow the outputs of the policy's layers on their way to `env.step`."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import nn

from rl_eval_callback.checks.recording.between_layers import BetweenLayers
from rl_eval_callback.checks.recording.noiseless import Exit, Noiseless
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree


class OutputFollower(BetweenLayers[Noiseless]):
    """Of one step at a time. It follows only layers that give as many values as in our call, so no minibatch."""

    def __init__(self, sizes: Mapping[nn.Module, int], action_size: int, is_training: Callable[[], bool]) -> None:
        """`sizes` holds how many values each of the policy's layers gives for one step."""
        super().__init__(is_training)
        self._sizes, self._action_size = sizes, action_size

    def begin_step(self, from_observation: bool) -> None:
        """Otherwise it begins at the first such layer, which spares an update that comes before."""
        self.begin(Noiseless(self._action_size, hears_every_draw=True) if from_observation else None)

    def end_step(self, action: Tree) -> list[Exit]:
        """Gives the tensors that may have become the action."""
        follower = self.follower
        self.close()
        if follower is not None and isinstance(action, torch.Tensor):
            follower.note_exit(action)
        return follower.exits if follower else []

    def end_batch(self) -> None:
        """Only the way from an observation may go on into the next."""
        if self.follower is not None and not self.follower.hears_every_draw:
            self.forget()

    def without_noise(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if that is not known."""
        if self.follower is None or not self.follower.hears_every_draw:
            return tensor
        quiet = self.follower.quiet_of(tensor)
        return None if quiet is None else quiet.values[-1]

    def on_output(self, layer: nn.Module, output: object) -> None:
        values = trees.first_leaf(output)
        if isinstance(values, torch.Tensor) and values.numel() == self._sizes.get(layer):
            self.follower = self.follower or Noiseless(self._action_size)
            with suppress(RuntimeError):  # Inside `vmap`, a tensor has no values.
                self.follower.start_from(layer, values)
