"""What training gives the policy's first layers."""

import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_a, uncompiled
from rl_eval_callback.support.generators import Generator, generator_state
from rl_eval_callback.support.trees import Array


class Call(NamedTuple):
    """What training gave a layer."""

    layer: nn.Module
    given: list[torch.Tensor]
    """The input without training's noise; empty if that is not known.

    It stays on its device until the action is sent.
    """
    updates: int
    """How many optimizer steps had been taken."""
    is_to_a_copy: bool
    """Whether it was a layer with nearly the same weights, as an actor has beside its moving average."""
    follows_a_draw: bool
    """Whether a generator outside torch was seen to move since the observation, so that `given` may hold its noise."""

    @property
    def values(self) -> Array:
        return trees.flat_values(self.given)

    @property
    def precision(self) -> float:
        return 3e-2 if any(map(trees.is_half_precision, self.given)) else 1e-3


class FirstInputs:
    """The calls of the first layers between one observation and the action that follows it."""

    def __init__(self, inputs: Mapping[nn.Module, Array], module: Any, compiled: list[nn.Module] | None) -> None:
        """`inputs` are those of our own call. `compiled` holds the module's `torch.compile` wrappers, or is None."""
        self._sizes = {layer: values.size for layer, values in inputs.items()}
        # A hook would change what is compiled, so there only a wrapper is heard, which runs outside its graph.
        self.wrappers = None if compiled is None else [each for each in compiled if uncompiled(each) in self._sizes]
        audible = list(self._sizes) if self.wrappers is None else list(map(uncompiled, self.wrappers))
        self._innermost = next((layer for layer in reversed(self._sizes) if layer in audible), None)
        self._copies: list[nn.Module] = []
        if self._innermost is not None and not any(is_a(layer, "_DropoutNd") for layer in self._sizes):
            self._copies = [each for each in module.modules() if _is_copy(each, self._innermost)]
            self._sizes |= dict.fromkeys(self._copies, self._sizes[self._innermost])
        self._module = module
        self.heard: deque[Call] = deque(maxlen=256)
        self._states: list[tuple[Generator, bytes]] = []
        self.optimizer_steps = 0
        self.other_steps = 0
        """How many steps other envs have taken since the observation."""

    @property
    def is_deaf(self) -> bool:
        """Whether no first layer of the policy can be hooked."""
        return self._innermost is None

    def clear(self) -> None:
        self.heard.clear()
        self.other_steps, self._states = 0, []

    def watch(self, held: Sequence[Generator]) -> None:
        """Until `clear`, notice draws from Python's and NumPy's generators, global or `held`. Torch's are replayed."""
        generators = [random, np.random, *(each for each in held if not isinstance(each, torch.Generator))]
        self._states = [(each, generator_state(each)) for each in generators]

    def acting_calls(self) -> list[Call]:
        """The calls that may have chosen the action.

        A minibatch has another number of rows or is followed by an update, and a warm-up step makes no call.
        """
        calls = [each for each in self.heard if each.layer is self._innermost]
        calls = [each for each in calls if not each.is_to_a_copy] or calls
        if len(calls) <= self.other_steps:  # All may have been for other envs.
            return []
        return [each for each in calls if each.updates == self._updates]

    def add(
        self,
        module: nn.Module,
        arguments: tuple[Any, ...],
        without_noise: Callable[[torch.Tensor], torch.Tensor | None],
    ) -> None:
        """Keep this call, if it is of a first layer and has as many values as one step has."""
        if module not in self._sizes:
            return
        leaves = [leaf for _, leaf in trees.leaves(arguments[:1]) if isinstance(leaf, torch.Tensor)]
        if sum(leaf.numel() for leaf in leaves) == self._sizes[module] and not any(map(_is_traced, leaves)):
            known = [each.detach().clone() for each in map(without_noise, leaves) if each is not None]
            given, is_copy = known if len(known) == len(leaves) else [], module in self._copies
            layer = self._innermost if is_copy and self._innermost is not None else module
            has_drawn = any(generator_state(each) != state for each, state in self._states)
            self.heard.append(Call(layer, given, self._updates, is_copy, has_drawn))

    @property
    def _updates(self) -> int:
        """The number of updates so far. Lightning counts only the steps of the optimizers that it has wrapped."""
        return int(self._module.global_step) + self.optimizer_steps


def _is_copy(candidate: nn.Module, layer: nn.Module) -> bool:
    """Whether it has nearly the layer's weights, as an actor has those of its moving average."""
    if candidate is layer or type(candidate) is not type(layer) or any(map(trees.is_lazy, candidate.parameters())):
        return False
    theirs, ours = (trees.flat_values(list(each.parameters(recurse=False))[:1]) for each in (candidate, layer))
    return theirs.shape == ours.shape and bool(np.linalg.norm(theirs - ours) < np.linalg.norm(ours) / 2)


def _is_traced(tensor: torch.Tensor) -> bool:
    """Whether the tensor has no values to read, as inside `vmap` or `torch.func.grad`."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False
