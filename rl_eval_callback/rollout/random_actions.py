"""`epsilon`: now and then, a uniformly random action takes the place of the policy's.

All that is drawn for an episode follows from its seed. So it does not matter in which row or process it is played.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, EnvBatch
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.policies.action_spaces import Space
from rl_eval_callback.policies.windows import Act
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

_OWN_STREAM = 1
"""Sets our draws apart from the env's, whose generator starts from the episode's seed alone."""
_STEPS_DRAWN_AT_ONCE = 64


class RandomActions:
    """Replaces some of the policy's actions. The policy is still called at every step, so its memory sees all."""

    def __init__(self, act: Act, envs: EnvBatch, epsilon: float) -> None:
        _require_uniform(envs.action_space)
        self._act, self._envs, self._epsilon = act, envs, epsilon
        self._rows = np.arange(envs.rows)
        self._is_random = np.zeros((envs.rows, _STEPS_DRAWN_AT_ONCE), bool)
        self._generators: dict[int, np.random.Generator] = {}
        self._spaces: dict[int, Space] = {}
        """A copy of the action space for each row, since a space holds the generator that it samples from."""

    def __call__(self, step: Step) -> Actions:
        # Without the rest of a chunk, or workers would play it as it is.
        values, floats, _ = self._act(step)
        if rows := self._draw_rows(step):
            masks = None if isinstance(self._envs.action_space, spaces.Box) else self._envs.masks(step)
            samples = [self._sample(step, row, masks) for row in rows]
            values = trees.map_together(lambda leaf, new: _replace_rows(leaf, rows, new), values, trees.stack(samples))
        return Actions(values, floats)

    def _draw_rows(self, step: Step) -> list[int]:
        phase = step.time % _STEPS_DRAWN_AT_ONCE
        for row in _playing(phase == 0, step):
            if step.time[row] == 0:
                self._begin(row, int(step.seed[row]))
            self._is_random[row] = self._generators[row].random(_STEPS_DRAWN_AT_ONCE) < self._epsilon
        return _playing(self._is_random[self._rows, phase], step)

    def _begin(self, row: int, seed: int) -> None:
        generator = self._generators[row] = np.random.default_rng([seed, _OWN_STREAM])
        if row not in self._spaces:
            self._spaces[row] = deepcopy(self._envs.action_space)
        self._spaces[row].seed(int(generator.integers(2**31)))

    def _sample(self, step: Step, row: int, masks: Array | None) -> Tree:
        space, mask = self._spaces[row], trees.take(masks, row)
        if mask is None and isinstance(observation := trees.take(step.observation, row), Mapping):
            mask = observation.get("action_mask", None)  # Where PettingZoo and RLlib keep it.
        try:
            return space.sample(_gymnasium_mask(space, mask))
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise EvalError(
                f"`epsilon` draws among the legal actions, but the env's action mask in {self._envs.locate(step, row)} "
                f"does not fit {space}. Give one flag for each choice of each of its parts. ({quote(error)})"
            ) from error


def _playing(chosen: Array, step: Step) -> list[int]:
    return [row for row in chosen.nonzero()[0].tolist() if row in step.playing]


def _replace_rows(leaf: Array, rows: list[int], values: Array) -> Array:
    """A copy of the array with these rows replaced. The policy may keep the one that it returned."""
    leaf, values = trees.copy_leaf(leaf), values.reshape(len(rows), *leaf.shape[1:])
    leaf[rows] = torch.as_tensor(values).to(leaf) if isinstance(leaf, torch.Tensor) else values
    return leaf


def _gymnasium_mask(space: Space, mask: Any) -> Any:
    """One row's mask as `space.sample` takes it. It may also come flat, as sb3-contrib has it."""
    if mask is None or isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.Dict):
        return {key: _gymnasium_mask(part, mask[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_gymnasium_mask(part, own) for part, own in zip(space, mask, strict=True))
    values = trees.flat_values(mask)
    flags = (values != 0).astype(np.int8)
    if isinstance(space, spaces.MultiBinary) and flags.size == np.prod(space.shape):
        return values.astype(np.int8).reshape(space.shape)  # Gymnasium's own: 0, 1, or 2 for either.
    # A row without a mask is given such a one if another row has one, and Gymnasium draws otherwise with a mask.
    if flags.all():
        return None
    if isinstance(space, spaces.MultiDiscrete):
        return _nested(np.split(flags, np.cumsum(space.nvec)[:-1]), space.shape)
    if isinstance(space, spaces.MultiBinary):  # Two flags for each bit: whether it may be 0, and whether 1.
        return (flags[1::2] * (1 + flags[::2])).reshape(space.shape)
    return flags


def _nested(parts: list[Array], shape: tuple[int, ...]) -> tuple[Any, ...]:
    if len(shape) == 1:
        return tuple(parts)
    size = len(parts) // shape[0]
    return tuple(_nested(parts[first : first + size], shape[1:]) for first in range(0, len(parts), size))


def _require_uniform(space: Space) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            _require_uniform(part)
    elif space is None:
        raise EvalError(
            "`epsilon` draws from the env's action space, but the env declares none that we can read. Give it a "
            "Gymnasium space as `single_action_space`, or leave `epsilon` out."
        )
    elif isinstance(space, spaces.Box) and not space.is_bounded():
        raise EvalError(
            f"`epsilon` draws uniformly from the action space, but {space} is unbounded. Give the evaluation env the "
            "bounds to draw within, as in `gymnasium.wrappers.TransformAction(env, lambda action: action, "
            f"gymnasium.spaces.Box(-1, 1, {space.shape}))`, or leave `epsilon` out."
        )
