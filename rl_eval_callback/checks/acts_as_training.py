"""Do we act as training does? What training gives the policy's first layer is held against what we would give it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rl_eval_callback.actor import Step
from rl_eval_callback.checks.between_layers import is_capturing, is_layer
from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.envs.wrappers import input_wrappers
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.copying.stand_ins import starting_over_if_overlooked
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.tracing import hearing_modules
from rl_eval_callback.policies.trials import Trials, agree, disturbed
from rl_eval_callback.policies.trying import Lessons, Stage, try_out
from rl_eval_callback.settings import Settings
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, is_a, uncompiled
from rl_eval_callback.support.trees import Array, Tree

MISMATCHES_IN_A_ROW = 3
_DRIFT_MARGIN = 10
"""Statistics that are updated twice in a step may go much further than they end up."""


class Expected(NamedTuple):
    """What we would make of one of training's observations."""

    inputs: dict[nn.Module, Array]
    """What each module is given, up to the first that has weights. Empty if that cannot be compared."""
    action: Array | None
    """None if it does not follow from that observation alone."""
    outputs: Mapping[nn.Module, torch.Tensor] = {}
    """What each layer gave last."""


@contextmanager
def tried_on(
    agent: Agent, settings: Settings, env: Env, observations: Sequence[Tree], lessons: Lessons
) -> Iterator[Trials]:
    """Our plan, settled on the latest observations of training's env. It may be called inside a training step."""
    rows = batch_size(env)
    space = row_action_space(env, rows) if rows else env.action_space
    if rows is None:
        rows, observations = 1, [trees.stack([each]) if settings.batched else [each] for each in observations]
    *earlier, observation = observations
    mask = np.ones((rows, int(space.n)), bool) if isinstance(space, spaces.Discrete) else None
    step = Step(observation, None, np.zeros(rows), np.zeros(rows, np.int64), [{}] * rows, None, mask, playing={0: 0})
    step.earlier, normalizer = earlier or None, agent.normalizer
    is_normalized = normalizer is not None and any(each.normalizes for each in input_wrappers(env, normalizer.live))
    with ExitStack() as stack:
        stack.enter_context(starting_over_if_overlooked())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        isolation = stack.enter_context(Isolation(agent.module, agent.replacements))
        stage = Stage(Reader.of(settings, rows), space, is_normalized)
        yield try_out(agent, stage, step, isolation, lessons, stack).trials


def expected_for(
    agent: Agent, settings: Settings, env: Env, observations: Sequence[Tree], lessons: Lessons
) -> Expected:
    """`observations` holds the history that `n_obs_steps` asks for, oldest first."""
    with tried_on(agent, settings, env, observations, lessons) as trials:
        plan, first = trials.plan, trials.first
        with _hearing_outputs(trials) as outputs:
            inputs = _first_inputs(trials, trials.fresh)
        if plan.remembers or plan.draws:  # Comparable only if neither memory nor noise reaches that layer.
            trials.fresh(trials.observing(disturbed(3)))
            again = _first_inputs(trials, lambda: trials.call(seed=1, reset=False))
            inputs = inputs if agree(list(inputs.values()), list(again.values())) else {}
        steady = plan.reader.deterministic and not plan.remembers and not plan.convention.takes_mask
        action = trees.flat_values(first.actions.values) if steady and not settings.n_action_steps else None
        return Expected({} if isinstance(plan.convention, ExplicitActor) else inputs, action, outputs)


@contextmanager
def _hearing_outputs(trials: Trials) -> Iterator[dict[nn.Module, torch.Tensor]]:
    outputs, thread = {}, threading.get_ident()

    def note(module: nn.Module, arguments: object, output: object) -> None:
        if threading.get_ident() == thread and is_layer(module):
            outputs[trials.copy.original_of(module)] = trees.copy_leaf(trees.first_leaf(output))

    with nn.modules.module.register_module_forward_hook(note):
        yield outputs


def _first_inputs(trials: Trials, call: Callable[[], object]) -> dict[nn.Module, Array]:
    """By the user's own modules, which are those that training calls."""
    inputs: dict[nn.Module, Array] = {}
    first_layer: list[nn.Module] = []

    def note(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        is_apart = trials.plan.normalizer is not None and trials.copy.is_normalizers(module)
        if not first_layer and not is_apart:
            inputs.setdefault(module, trees.flat_values(arguments[:1]))
            first_layer.extend(module for _ in module.parameters(recurse=False))

    with hearing_modules(note):
        call()
    if not first_layer or not inputs[first_layer[0]].size:
        return {}
    return {trials.copy.original_of(module): values for module, values in inputs.items()}


class Call(NamedTuple):
    """What training gave a layer."""

    layer: nn.Module
    given: list[torch.Tensor]
    """Without the noise that training has added; empty if that is not known. They are read once the action is sent."""
    updates: int
    """How many optimizer steps had been taken."""

    @property
    def values(self) -> Array:
        return trees.flat_values(self.given)

    @property
    def precision(self) -> float:
        return 3e-2 if any(each.dtype in (torch.float16, torch.bfloat16) for each in self.given) else 1e-3


class LayerListener:
    """Hears what training gives the first layers between one observation and the action that follows it."""

    def __init__(
        self, expected: Expected, module: Any, compiled: list[nn.Module] | None, is_training: Callable[[], bool]
    ) -> None:
        """`compiled` holds the module's `torch.compile` wrappers; it is None if nothing is compiled."""
        self._sizes = {layer: values.size for layer, values in expected.inputs.items()}
        # A hook would change what is compiled, so there only a wrapper is heard, which runs outside its graph.
        self._wrappers = None if compiled is None else [each for each in compiled if uncompiled(each) in self._sizes]
        audible = list(self._sizes) if self._wrappers is None else list(map(uncompiled, self._wrappers))
        self._innermost = next((layer for layer in reversed(self._sizes) if layer in audible), None)
        self._copies: list[nn.Module] = []
        if self._innermost is not None and not any(is_a(layer, "_DropoutNd") for layer in self._sizes):
            self._copies = [each for each in module.modules() if _is_copy(each, self._innermost)]
            self._sizes |= dict.fromkeys(self._copies, self._sizes[self._innermost])
        self._module, self._is_training, self._thread = module, is_training, threading.get_ident()
        self._optimizer_steps = 0
        self._hooks = ExitStack()
        self._heard: deque[Call] = deque(maxlen=256)
        self._mismatches = 0
        self.without_noise: Callable[[torch.Tensor], torch.Tensor | None] = lambda tensor: tensor
        self.is_on = False
        self.other_steps = 0
        """Those that other envs have taken since the observation."""

    @property
    def is_deaf(self) -> bool:
        return self._innermost is None

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._mismatches)

    def drop_doubt(self) -> None:
        self._mismatches = 0

    def switch(self, on: bool) -> None:
        self._heard.clear()
        self.other_steps = 0
        if not on:
            self._hooks.close()
        elif not self.is_on and self._wrappers is None:
            # Not on the layer itself, where copies of the module would take it along.
            self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(self._on_call))
            self._hooks.enter_context(register_optimizer_step_post_hook(self._on_update))
        elif not self.is_on:
            for wrapper in self._wrappers or ():
                self._hooks.enter_context(wrapper.register_forward_pre_hook(_Hook(self._on_call)))
        self.is_on = on

    def acting_calls(self) -> list[Call]:
        """Minibatches have another number of rows or are followed by an update, and a warm-up makes no call."""
        calls = [each for each in self._heard if each.layer is self._innermost]
        calls = calls or [each for each in self._heard if each.layer in self._copies]
        if len(calls) <= self.other_steps:  # All may have been for other envs.
            return []
        return [each for each in calls if each.updates == self._updates]

    def matches(self, ours: Expected, earlier: Expected) -> bool:
        """Statistics that moved between the two trials may have been applied anywhere along their way."""
        for call in self._heard:
            layer = self._innermost if call.layer in self._copies else call.layer
            if layer in ours.inputs and call.given:
                values = ours.inputs[layer]
                drift = np.nan_to_num(np.abs(values - earlier.inputs.get(layer, values))).max()
                slack = call.precision * np.abs(np.nan_to_num(values)).mean() + _DRIFT_MARGIN * drift
                if np.allclose(call.values, values, call.precision, slack, equal_nan=True):
                    self._mismatches = 0
                    return True
        return False

    def note_mismatch(self, expected: Expected, observation: Tree) -> str | None:
        """Gives the refusal once there have been enough."""
        calls, ours = self.acting_calls(), expected.inputs.get(self._innermost)  # type: ignore[arg-type]
        # An averaged copy may hold statistics of its own, which lag. So it is compared only if we apply nothing.
        if ours is None or (calls[0].layer in self._copies and not agree(ours, observation)):
            return None
        self._mismatches += 1
        if self._mismatches < MISMATCHES_IN_A_ROW:
            return None
        theirs, ours = (np.array2string(each[:4], precision=4) for each in (calls[-1].values, ours))
        return (
            f"We would not act as training does. For the same observation, training gave the policy's first layer "
            f"({type(self._innermost).__name__}) values that start {theirs}, and we would give it {ours}. Name what "
            "training does to observations in `normalizer`, or do it in a method of the module and name that in "
            "`policy`."
        )

    def _on_call(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        module = module if self._wrappers is None else uncompiled(module)
        if module in self._sizes and self._is_training() and not is_capturing():
            leaves = [leaf for _, leaf in trees.leaves(arguments[:1]) if isinstance(leaf, torch.Tensor)]
            if sum(leaf.numel() for leaf in leaves) == self._sizes[module] and not any(map(_is_traced, leaves)):
                quiet = list(map(self.without_noise, leaves))
                known = [each.detach().clone() for each in quiet if each is not None]
                self._heard.append(Call(module, known if len(known) == len(leaves) else [], self._updates))

    def _on_update(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._optimizer_steps += 1

    @property
    def _updates(self) -> int:
        """Lightning counts only the steps of the optimizers that it has wrapped."""
        return int(self._module.global_step) + self._optimizer_steps


class _Hook:
    """A copy or a pickle of the module that is made meanwhile gets a hook that does nothing."""

    def __init__(self, listen: Callable[..., None] | None = None) -> None:
        self._listen = listen

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self._listen is not None:
            self._listen(module, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _is_copy(candidate: nn.Module, layer: nn.Module) -> bool:
    """Whether it has nearly the layer's weights, as an actor has those of its moving average."""
    if candidate is layer or type(candidate) is not type(layer) or any(map(trees.is_lazy, candidate.parameters())):
        return False
    theirs, ours = (trees.flat_values(list(each.parameters(recurse=False))[:1]) for each in (candidate, layer))
    return theirs.shape == ours.shape and bool(np.linalg.norm(theirs - ours) < np.linalg.norm(ours) / 2)


def _is_traced(tensor: torch.Tensor) -> bool:
    """Inside `vmap` or `torch.func.grad`, a tensor has no values to read."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False
