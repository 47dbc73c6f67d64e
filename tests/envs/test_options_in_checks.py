"""A check that resets an evaluation env gives it the user's `reset_options`, as the episodes do."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv

from rl_eval_callback import EvalError, evaluate
from tests.checks.test_same_env import Steps
from tests.training import callback, fit

OPTIONS = {"gain": 3.0}


class Configurable(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, needs_options=False):
        self.config, self.needs_options = {"gain": 1.0}, needs_options

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.config.update(options if self.needs_options else options or {})
        return self.np_random.normal(size=3).astype("f"), {}

    def step(self, action):
        return self.np_random.normal(size=3).astype("f"), self.config["gain"], False, False, {}


def still(observations):
    return torch.zeros(len(observations), 1)


def test_what_the_options_set_in_trainings_env_and_in_ours_is_no_difference(monkeypatch):
    monkeypatch.setitem(gym.registry, "Configurable-v0", gym.envs.registration.EnvSpec("Configurable-v0", Configurable))
    module = Steps(gym.make("Configurable-v0"))
    module.env.reset(options=OPTIONS)
    evaluation = callback("Configurable-v0", policy="net", max_episode_steps=3, reset_options=OPTIONS)
    fit(module, evaluation, max_steps=20)
    assert evaluation.result.metrics["avg_reward"] == 9


def test_a_wrapper_whose_learning_the_options_switch_off_is_not_refused():
    class Centres(gym.ObservationWrapper):
        def __init__(self):
            super().__init__(Configurable())
            self.mean = np.zeros(3)

        def reset(self, *, seed=None, options=None):
            self.learns = not options
            return super().reset(seed=seed, options=options)

        def observation(self, observation):
            self.mean += self.learns * (observation - self.mean) / 10
            return (observation - self.mean).astype("f")

    result = evaluate(still, Centres, num_episodes=2, max_episode_steps=3, reset_options=OPTIONS)
    assert result.returns.tolist() == [9, 9]


class Halves(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward / 2, *rest


def halved():
    return gym.wrappers.TimeLimit(Halves(Configurable(needs_options=True)), 3)


def test_a_reward_wrapper_in_a_subprocess_is_seen_in_an_env_that_needs_its_options():
    with pytest.raises(EvalError, match=r'skip_checks=\["reward"\]'):
        evaluate(still, partial(AsyncVectorEnv, [halved] * 2, context="fork"), num_episodes=2, reset_options=OPTIONS)


def test_an_idle_wrapper_of_an_env_that_needs_its_options_does_not_excuse_a_forgotten_scale():
    class Idle(gym.Wrapper):
        def step(self, action):
            return self.env.step(action)

    class Scales(Steps):
        def training_step(self, batch, batch_idx):
            self.obs = self.obs / 255
            return super().training_step(batch, batch_idx)

    settings = {"policy": "net", "max_episode_steps": 3, "reset_options": OPTIONS}
    with pytest.raises(EvalError, match="acts_as_training"):
        fit(Scales(Configurable()), callback(lambda: Idle(Configurable(needs_options=True)), **settings), max_steps=20)
