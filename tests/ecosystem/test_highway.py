"""highway-env, whose `configure` takes effect at the next reset."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

from rl_eval_callback import Evaluator, evaluate
from tests.fakes import Spy, plain_loop, records

BRIEF = {"vehicles_count": 3, "duration": 4, "lanes_count": 2}


def configured(**config):
    env = gym.make("highway_env:highway-fast-v0")
    env.unwrapped.configure(BRIEF | config)
    return env


class Closes(gym.ObservationWrapper):
    closed = False

    def observation(self, observation):
        return observation

    def close(self):
        self.closed = True


def driver(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(25, outputs), nn.Tanh())


@pytest.mark.parametrize("is_built", [False, True])
def test_the_action_space_is_the_configured_one(is_built):
    make, policy = partial(configured, action={"type": "ContinuousAction"}), driver(2)
    expected = plain_loop(make, lambda observation: policy(torch.tensor(observation)[None])[0].numpy(), 3)
    assert records(evaluate(policy, make() if is_built else make, num_episodes=3, num_envs=1)) == expected


def test_envs_are_kept_until_the_file_that_configures_them_changes():
    built, policy = Spy(), driver(5)

    def make():
        built(env := Closes(configured(**json.loads(Path("road.json").read_text()))))
        return env

    with Evaluator(make, num_episodes=4) as evaluator:
        for duration in (2, 10):
            Path("road.json").write_text(json.dumps({"duration": duration}))
            expected = plain_loop(make, lambda observation: int(policy(torch.tensor(observation)[None]).argmax()), 4)
            assert records(evaluator.evaluate(policy)) == expected
            kept = [env for env in built.seen if not env.closed]
            assert records(evaluator.evaluate(policy)) == expected
            assert (len(kept), [env for env in built.seen if not env.closed]) == (4, kept)
