"""Do we act as training does? We compare what training gives the policy's first layer with what we would give it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rl_eval_callback.actor import Step
from rl_eval_callback.checks.added_noise import AddedNoise
from rl_eval_callback.checks.recording import Expected, Record
from rl_eval_callback.checks.recording.between_layers import is_layer
from rl_eval_callback.checks.recording.inputs import Call
from rl_eval_callback.checks.recording.sources import last_layers
from rl_eval_callback.envs.layers import batch_size
from rl_eval_callback.envs.vector import row_action_space
from rl_eval_callback.envs.wrappers import input_wrappers
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.convention import ExplicitActor
from rl_eval_callback.policies.copying.stand_ins import starting_over_if_overlooked
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.tracing import hearing_modules, hearing_outputs
from rl_eval_callback.policies.trials import Trials, agree, disturbed
from rl_eval_callback.policies.trying import Lessons, Stage, try_out
from rl_eval_callback.settings import Settings
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.trees import Array, Tree

MISMATCHES_IN_A_ROW = 3
_DRIFT_MARGIN = 10
"""The slack, as a multiple of how far the statistics moved. Two updates in one step may overshoot their end point."""


@contextmanager
def tried_on(
    agent: Agent, settings: Settings, env: Env, observations: Sequence[Tree], lessons: Lessons
) -> Iterator[Trials]:
    """Try the policy out on the latest observations of training's env. This is safe inside a training step."""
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
    agent: Agent, settings: Settings, env: Env, observations: Sequence[Tree], lessons: Lessons, follows: bool
) -> Expected:
    """Work out what we would do with one of training's observations.

    `observations` is the history that `n_obs_steps` asks for, oldest first. With `follows`, one more call finds the
    layers that the action is computed from.
    """
    with tried_on(agent, settings, env, observations, lessons) as trials:
        ours = expected_of(trials, settings)
        if not follows or ours.action is None:
            return ours
        layers = last_layers(lambda: trials.call_fresh().actions.values, ours.action.size)
        return ours._replace(last_layers=frozenset(map(trials.copy.original_of, layers)))


def expected_of(trials: Trials, settings: Settings) -> Expected:
    """Collect the first layer's input, the layers' outputs and the action for the trials' own observation."""
    plan, first = trials.plan, trials.first
    with _layer_outputs(trials) as outputs:
        inputs = _first_inputs(trials, trials.call_fresh)
    if plan.remembers or plan.draws:  # Comparable only if neither memory nor noise reaches that layer.
        trials.call_fresh(trials.observing(disturbed(3)))
        again = _first_inputs(trials, lambda: trials.call(seed=1, reset=False))
        inputs = inputs if agree(list(inputs.values()), list(again.values())) else {}
    steady = plan.reader.deterministic and not plan.remembers and not plan.convention.takes_mask
    action = trees.flat_values(first.actions.values) if steady and not settings.n_action_steps else None
    return Expected({} if isinstance(plan.convention, ExplicitActor) else inputs, action, outputs)


@contextmanager
def _layer_outputs(trials: Trials) -> Iterator[dict[nn.Module, torch.Tensor]]:
    outputs = {}

    def note(module: nn.Module, arguments: object, output: object) -> None:
        if is_layer(module):
            outputs[trials.copy.original_of(module)] = trees.copy_leaf(trees.first_leaf(output))

    with hearing_outputs(note):
        yield outputs


def _first_inputs(trials: Trials, call: Callable[[], object]) -> dict[nn.Module, Array]:
    """The input of each module up to the first with weights, keyed by the user's own modules, which training calls."""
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


class SameInput:
    """Compares what we give the first layer with what training gave it, over several steps."""

    def __init__(self) -> None:
        self.has_matched = False
        self.is_open = True
        """Whether more steps are wanted for now."""
        self.mismatches = 0
        self.may_be_noisy = False
        """Whether a difference has followed a draw outside torch."""
        self._noise = AddedNoise()

    def compare(self, record: Record, ours: Expected, earlier: Expected | None, observation: Tree) -> str | None:
        """Add one step to the comparison, and return the refusal once there is enough evidence.

        `earlier` is what we expected before training could update its statistics with this observation.
        """
        is_match = any(_matches(call, ours, earlier or ours) for call in record.calls)
        if is_match or not all(call.given for call in record.acting_calls):  # Noise without a centre went into it.
            self.has_matched |= is_match
            self._accept()
            return None
        call = record.acting_calls[-1]
        values = ours.inputs.get(call.layer)
        # An averaged copy may hold statistics of its own, which lag. So it is compared only if we apply nothing.
        if values is None or (call.is_to_a_copy and not agree(values, observation)):
            return None
        if call.follows_a_draw:
            self.may_be_noisy = True
            if not self._noise.add(call.values, values):
                if not self._noise.is_open:
                    self._accept()
                return None
        else:
            self.mismatches += earlier is not None or not self.mismatches
            if self.mismatches < MISMATCHES_IN_A_ROW:
                return None
        self.is_open, self._noise = False, AddedNoise()
        theirs, own = (np.array2string(each[:4], precision=4) for each in (call.values, values))
        return (
            f"We would not act as training does. For the same observation, training gave the policy's first layer "
            f"({type(call.layer).__name__}) values that start {theirs}, and we would give it {own}. Name what "
            "training does to observations in `normalizer`, or do it in a method of the module and name that in "
            "`policy`. If it only adds noise, skip this check."
        )

    def _accept(self) -> None:
        self.is_open, self.mismatches, self._noise = False, 0, AddedNoise()


def _matches(call: Call, ours: Expected, earlier: Expected) -> bool:
    """Whether training's input is ours, allowing for statistics that moved between our two trial calls."""
    if (values := ours.inputs.get(call.layer)) is None or not call.given:
        return False
    drift = np.nan_to_num(np.abs(values - earlier.inputs.get(call.layer, values))).max()
    slack = call.precision * np.abs(np.nan_to_num(values)).mean() + _DRIFT_MARGIN * drift
    return np.allclose(call.values, values, call.precision, slack, equal_nan=True)
