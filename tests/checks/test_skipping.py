"""Rounding is no reason to refuse, and each refusal of a check names the check that turns it off."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Echo, identity
from tests.memory_policies import History
from tests.remembering import Choices, Digits, alone, close_to, played


class Hardware(gym.Env):
    """State outside Python. It passes for an env, so no copy holds it."""

    def __init__(self):
        self.random, self.calls = np.random.default_rng(0), 0

    def rounded(self, values):
        """As a sum in no fixed order gives them."""
        return values * torch.as_tensor(1 + self.random.integers(-2, 3, values.shape) * 2.0**-23).float()

    def count(self):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize("choose", [identity, lambda scores: scores.argmax(1)])
def test_scores_that_differ_in_their_last_bits_from_call_to_call_are_scored(choose, size):
    hardware = Hardware()

    def scores(obs):
        return size * (1 + (obs + torch.tensor([0, 0.5])) / 1000)

    ours = played(lambda obs: choose(hardware.rounded(scores(obs))), Choices)
    assert ours == alone(lambda obs: scores(obs).argmax(1), env=Choices)


def test_actions_that_differ_in_their_last_bits_from_call_to_call_are_scored():
    hardware = Hardware()
    ours = played(lambda obs: hardware.rounded(2 + obs[:, :1] / 10) - 2.5)
    assert ours == close_to(alone(lambda obs: obs[:, :1] / 10 - 0.5))


def hidden_memory():
    hardware = Hardware()
    return lambda obs: obs[:, :1] * hardware.count()


def unblanked():
    policy = History()
    policy.reset = None
    return policy


REFUSED = {
    "hidden memory": (hidden_memory, Digits, "memory"),
    "memory": (unblanked, Digits, "memory"),
    "sampling": (lambda: lambda obs: torch.randn(len(obs), 1), Digits, "two_ways_to_act"),
    "mixing": (lambda: lambda obs: obs[:, :1] - obs.mean(), Digits, "row_mixing"),
    "nan": (lambda: lambda obs: (obs * torch.nan).argmax(1), Choices, "finite"),
    "blank statistics": (lambda: identity, lambda: gym.wrappers.NormalizeObservation(Echo()), "env_statistics"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_is_turned_off_by_the_name_that_it_gives(case):
    make, env, name = REFUSED[case]
    with pytest.raises(EvalError, match=re.escape(f'`skip_checks=["{name}"]`')):
        evaluate(make(), env, num_episodes=3)
    assert len(evaluate(make(), env, num_episodes=3, skip_checks=[name]).episodes) == 3


def test_a_function_may_be_applied_twice_on_purpose():
    def halve(obs):
        return obs / 2

    def env():
        return gym.wrappers.TransformObservation(Digits(), halve, None)

    with pytest.raises(EvalError, match=r'would both normalize.*skip_checks=\["env_statistics"\]'):
        played(lambda obs: obs[:, :1], env, normalizer=halve)
    twice = played(lambda obs: obs[:, :1], env, normalizer=halve, skip_checks=["env_statistics"])
    assert twice == alone(lambda obs: obs[:, :1] / 4)
