"""highway-env, whose `configure` takes effect at the next reset."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import Spy, plain_loop, records
from tests.training import Climber, callback, fit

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


class Drives(Climber):
    def __init__(self):
        super().__init__()
        self.env, self.driver = configured(), driver(5)

    def training_step(self, batch, batch_idx):
        self.env.step(int(self.driver(torch.tensor(self.env.reset()[0])[None]).argmax()))
        return super().training_step(batch, batch_idx)


def test_the_id_is_refused_where_training_has_configured_its_env():
    with pytest.raises(EvalError, match=r"config\['lanes_count'\]` is 2 in training and 3 here"):
        fit(Drives(), callback("highway_env:highway-fast-v0", policy="driver", max_episode_steps=2), max_steps=3)
    fit(module := Drives(), scorer := callback(configured, policy="driver"), max_steps=3)
    expected = plain_loop(
        configured, lambda observation: int(module.driver(torch.tensor(observation)[None]).argmax()), 2
    )
    assert records(scorer.result) == expected
