"""What is known of a wrapper without running it: much for a library's own wrappers, and little for the user's."""

from inspect import ismethod
from itertools import pairwise
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, vector

from rl_eval_callback.envs.layers import layers, remote_envs, sub_envs
from rl_eval_callback.support.foreign import Env, defining_class, package_of
from rl_eval_callback.support.libraries import integration_of, integration_of_class, is_listed

INPUT_WRAPPERS = (
    gym.ObservationWrapper,
    gym.ActionWrapper,
    vector.VectorObservationWrapper,
    vector.VectorActionWrapper,
)
REWARD_WRAPPERS = (gym.RewardWrapper, vector.VectorRewardWrapper)
_PASS_THE_STEP_ON = frozenset(
    {
        *("Wrapper", "VectorWrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "DictInfoToList"),
        *(cls.__name__ for cls in INPUT_WRAPPERS),
    }
)


def is_statistics(cls: type) -> bool:
    """Whether the wrapper records an episode's return, and so marks where the user reads the score."""
    return is_listed(cls, integration_of_class(cls).statistics_wrappers)


def reshapes_reward(cls: type) -> bool:
    """Whether the wrapper is a known normalizer or clipper of rewards."""
    return is_listed(cls, integration_of_class(cls).reward_reshapers)


def ends_at_lost_life(cls: type) -> bool:
    return is_listed(cls, integration_of_class(cls).life_loss_wrappers)


def keeps_reward(cls: type) -> bool:
    """Whether each step is known to be one step of the env beneath, with the same reward."""
    owner = defining_class(cls, "step") or cls
    stock = package_of(owner) in integration_of_class(owner).packages
    return stock and (owner.__name__ in _PASS_THE_STEP_ON or is_statistics(owner))


def hiding_depth(wrappers: list[type]) -> int:
    """How many of these wrappers, from the outside in, hide the task's reward, judged by their classes."""
    statistics = [depth for depth, cls in enumerate(wrappers) if is_statistics(cls)]
    hiding = [
        depth + 1
        for depth, cls in enumerate(wrappers)
        if reshapes_reward(cls) or ends_at_lost_life(cls) or (not statistics and issubclass(cls, REWARD_WRAPPERS))
    ]
    depth = max([0, *statistics, *hiding])
    return 0 if all(map(keeps_reward, wrappers[:depth])) else depth


class InputWrapper(NamedTuple):
    """A wrapper that may change observations or actions."""

    name: str
    certain: bool
    """Whether it is known to change them. Otherwise only running it can tell."""
    normalizes: bool = False
    likely: bool = True
    """Whether its class or its spaces suggest that it changes them."""
    observes: bool = True
    """Whether it may change observations, and not only actions."""


def input_wrappers(env: Env, normalizer: object = None) -> list[InputWrapper]:
    """The env's input wrappers from the outside in, then its first sub-env's. `normalizer` is the user's own."""
    found: list[InputWrapper | None] = []
    for chain in (layers(each) for each in (env, *sub_envs(env)[:1])):
        for layer in chain:
            found += [InputWrapper(name, True, norm) for name, norm in integration_of(layer).transforms(layer)]
        found += [_describe(type(outer), outer, inner, normalizer) for outer, inner in pairwise(chain)]
    if remote := remote_envs(env):
        found += map(_describe, remote.wrapper_classes())
    return [each for each in found if each is not None]


def may_change_observations(wrapper: Env, inner: Env) -> bool:
    described = _describe(type(wrapper), wrapper, inner)
    return described is not None and described.observes


def holds_moments(layer: Env) -> bool:
    """Whether it normalizes with an `obs_rms`, as Gymnasium's NormalizeObservation does."""
    table = getattr(layer, "__dict__", {}).get("obs_rms")
    tables = table.values() if isinstance(table, dict) else [table]
    complete = all(hasattr(each, name) for each in tables for name in ("mean", "var", "count"))
    return complete and integration_of(layer).normalizes(layer)


def _applies(wrapper: Env, normalizer: object) -> bool:
    """Whether the normalizer is a method of the wrapper, or a thing that the wrapper holds."""
    owner = normalizer.__self__ if ismethod(normalizer) else normalizer
    held = [each.__self__ if ismethod(each) else each for each in getattr(wrapper, "__dict__", {}).values()]
    return owner is not None and any(each is owner for each in (wrapper, *held))


def _casts_between_floats(wrapper: Env, inner: Env) -> bool:
    """Whether the wrapper's spaces differ from the inner env's only by the float type of the observations."""
    if not isinstance(wrapper, gym.Wrapper | vector.VectorWrapper) or wrapper.action_space != inner.action_space:
        return False
    ours, theirs = wrapper.observation_space, inner.observation_space
    if not (isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box)) or ours.shape != theirs.shape:
        return False
    if not np.issubdtype(ours.dtype, np.floating) or not np.issubdtype(theirs.dtype, np.floating):
        return False
    may_cast = ours.dtype != theirs.dtype or type(wrapper).__name__ == "DtypeObservation"
    return may_cast and np.allclose([ours.low, ours.high], [theirs.low, theirs.high])


def _describe(cls: type, wrapper: Env = None, inner: Env = None, normalizer: object = None) -> InputWrapper | None:
    integration, name = integration_of_class(cls), cls.__name__
    is_remote_normalizer = wrapper is None and issubclass(cls, gym.wrappers.NormalizeObservation)
    if is_remote_normalizer or holds_moments(wrapper) or _applies(wrapper, normalizer):
        return InputWrapper(name, True, normalizes=True)
    if _casts_between_floats(wrapper, inner):  # Observations reach the policy in its own precision anyway.
        return InputWrapper(name, False)
    changes_spaces = isinstance(wrapper, gym.Wrapper) and any(
        getattr(wrapper, space) != getattr(inner, space) for space in ("observation_space", "action_space")
    )
    is_stock = package_of(cls) in integration.packages
    observes = not issubclass(cls, gym.ActionWrapper | vector.VectorActionWrapper)
    if cls is gym.wrappers.FlattenObservation and not changes_spaces:  # CleanRL puts it on flat observations too.
        return InputWrapper(name, False)
    if changes_spaces or is_listed(cls, integration.input_wrappers) or (is_stock and issubclass(cls, INPUT_WRAPPERS)):
        return InputWrapper(name, True, observes=observes)
    if is_stock or not issubclass(cls, gym.Wrapper | vector.VectorWrapper):
        return None
    if issubclass(cls, INPUT_WRAPPERS):
        return InputWrapper(name, False, observes=observes)
    return None if package_of(defining_class(cls, "step")) == "gymnasium" else InputWrapper(name, False, likely=False)
