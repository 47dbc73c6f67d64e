"""The composed loops of `test_same_action`, with one more part around them."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError
from tests.checks.test_same_action import REPLAYED_NOISE, Loop, composed, train

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


def around(loop, part):
    """`part(loop, actions)` gives what is sent in their place."""
    explore = loop.explore
    loop.explore = lambda loop, obs: part(loop, explore(loop, obs))
    return loop


def drifting(loop, actions):
    loop.drift = 0.9 * loop.drift + loop.generator.normal(0, 0.1, actions.shape)
    return actions + loop.drift


IN_NUMPY = {
    "noise": lambda loop, actions: actions + loop.generator.normal(0, 0.3, actions.shape),
    "drifting noise": drifting,
    "epsilon": lambda loop, actions: (
        loop.generator.uniform(-5, 5, actions.shape) if loop.generator.random() < 0.3 else actions
    ),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("part", IN_NUMPY)
def test_exploration_in_numpy_never_has_the_right_policy_refused(part, seed):
    train(around(composed(seed, REPLAYED_NOISE)[1](None), IN_NUMPY[part]), batches=45, clip_actions=False)


def in_autocast(loop):
    def net(obs):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.nn.Sequential.forward(loop.net, obs).float()

    explore = loop.explore

    def patched(loop, obs):
        loop.net.forward = net
        try:
            return explore(loop, obs)
        finally:
            del loop.net.forward

    loop.explore = patched
    return loop


@pytest.mark.parametrize("seed", range(6))
def test_under_autocast_the_right_policy_is_scored_and_one_that_lacks_a_part_is_refused(seed):
    names, without = composed(seed, REPLAYED_NOISE)
    train(in_autocast(without(None)), clip_actions=False)
    for name in names:
        with pytest.raises(EvalError, match="loop_actions"):
            train(in_autocast(without(name)), clip_actions=False)


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.parametrize("noise", REPLAYED_NOISE)
def test_a_clip_to_other_limits_than_the_boxs_is_missed(noise, rows):
    def explore(loop, obs):
        return REPLAYED_NOISE[noise](loop, obs, loop.net(obs)).clamp(-0.2, 0.2).numpy()

    train(Loop(explore, lambda loop, obs: loop.net(obs).clamp(-0.2, 0.2), rows=rows))
    with pytest.raises(EvalError, match=r"clamp\(-0.2, 0.2\)"):
        train(Loop(explore, lambda loop, obs: loop.net(obs), rows=rows))


@pytest.mark.parametrize("seed", range(3))
def test_large_actions_that_are_scaled_to_narrow_bounds_are_missed_behind_numpy_noise(seed):
    def explore(loop, obs):
        return (0.4 * (0.7 * loop.net(obs)).tanh().numpy() + loop.generator.normal(0, 0.01, 17)).clip(-0.4, 0.4)

    def loop_with(scale):
        space = gym.spaces.Box(-0.4, 0.4, (17,))
        return Loop(explore, lambda loop, obs: scale * (0.7 * loop.net(obs)).tanh(), space, seed=seed)

    assert np.isfinite(train(loop_with(0.4)))
    with pytest.raises(EvalError, match="squashes or rescales"):
        train(loop_with(1))
