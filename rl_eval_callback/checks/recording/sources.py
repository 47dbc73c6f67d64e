"""Which layers is our own action computed from? Our call is followed in the same way as training's."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
import torch
from torch import nn

from rl_eval_callback.checks.recording.between_layers import BetweenLayers
from rl_eval_callback.checks.recording.noiseless import Noiseless
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree


class _FromEveryLayer(BetweenLayers[Noiseless]):
    def on_output(self, layer: nn.Module, output: object) -> None:
        if self.follower is not None and isinstance(values := trees.first_leaf(output), torch.Tensor):
            self.follower.start_from(layer, values)


def last_layers(act: Callable[[], Tree], action_size: int) -> set[nn.Module]:
    """The layers whose outputs make up the action that `act` returns. Empty if that cannot be followed."""
    with closing(_FromEveryLayer(lambda: True)) as recorder:
        recorder.begin(follower := Noiseless(action_size))
        action = act()
        recorder.forget()
    if isinstance(action, torch.Tensor):
        follower.note_exit(action)
    sent = trees.flat_values(action)
    quiets = (each.quiet for each in follower.exits if np.array_equal(trees.flat_values(each.values), sent))
    return {source.layer for quiet in quiets if quiet for source in quiet.sources}
