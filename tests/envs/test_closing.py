"""EmbodiChain's simulated envs end the process when they are closed, unless a variable says not to."""

import os

import gymnasium as gym
import pytest

from rl_eval_callback import EvalError, evaluate
from tests.fakes import TensorCorridor, zeros

SWITCH = "EMBODICHAIN_SIM_EXIT_PROCESS"


class Simulated(TensorCorridor, gym.Env):
    __module__ = "embodichain.lab.gym.envs"
    sim = object()
    observation_space, action_space = gym.spaces.Box(0, 9, (4, 2)), gym.spaces.MultiDiscrete([2] * 4)

    def __init__(self, exits):
        super().__init__()
        self.exits = exits

    def close(self):
        self.exits.append(os.getenv(SWITCH, "1") != "0")


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.OrderEnforcing], ids=["raw", "wrapped"])
def test_closing_neither_ends_the_process_nor_leaves_the_variable_set(monkeypatch, wrap):
    monkeypatch.delenv(SWITCH, raising=False)
    exits = []
    assert evaluate(zeros, lambda: wrap(Simulated(exits)), num_episodes=8).returns.tolist() == [3] * 8
    assert exits == [False]
    assert SWITCH not in os.environ


def test_an_error_is_not_lost_to_the_close_that_follows_it(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    exits = []
    with pytest.raises(EvalError, match="ZeroDivisionError"):
        evaluate(lambda obs: 1 / 0, lambda: Simulated(exits))
    assert exits == [False]
    assert os.environ[SWITCH] == "1"
