"""A policy may mix its rows only once it meets observations that are unlike the first ones."""

from functools import partial

import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Corridor
from tests.policies.test_windows import Drift


class Pays(Corridor):
    """The first observation is the time, and the reward is the action."""

    def __init__(self):
        super().__init__((40, 10))
        self.action_space = type(self.observation_space)(-9, 9, (1,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, action.item(), *rest


def stops_all_if_any_is_late(obs):
    return torch.ones(len(obs), 1) * (not (obs[:, 0] >= 30).any())


def scales_by_the_largest(obs):
    return torch.ones(len(obs), 1) / (obs[:, 0].max() / 30).clamp(min=1)


@pytest.mark.parametrize("policy", [stops_all_if_any_is_late, scales_by_the_largest])
def test_it_is_refused(policy):
    with pytest.raises(EvalError, match="depends on the others in its batch"):
        evaluate(policy, Pays, num_episodes=8, num_envs=4)


def test_the_same_code_on_each_row_alone_is_scored():
    result = evaluate(lambda obs: (obs[:, :1] < 30).float(), Pays, num_episodes=2)
    assert result.returns.tolist() == [30, 10]


def test_rounding_that_follows_the_batchs_size_is_no_mixing_even_if_it_flips_a_close_choice():
    def rounds_as_a_gpu_may(obs):
        return torch.tensor([1.0, 1.001 if len(obs) == 32 else 0.999]).expand(len(obs), 2)

    assert evaluate(rounds_as_a_gpu_may, Corridor).metrics["avg_reward"] == 3


class Holds(Drift):
    """The second number is 0 at every start, and then that which is given."""

    def __init__(self, later):
        self.later = later

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.left = 20
        return observation * np.float32([1, 0]), info

    def step(self, action):
        observation, *rest = super().step(action)
        return np.float32([observation[0], self.later]), *rest


@pytest.mark.parametrize("num_envs", [2, 3, 4, 5, 8, 32])
@pytest.mark.parametrize(("later", "is_held"), [(1, lambda value: value > 0.5), (7, lambda value: value == 7)])
def test_a_flag_that_is_read_from_the_first_row_for_all_is_refused(later, is_held, num_envs):
    with pytest.raises(EvalError, match="batched=False"):
        evaluate(lambda obs: obs * (-0.5 if is_held(obs[0, 1]) else -0.1), partial(Holds, later), num_envs=num_envs)
