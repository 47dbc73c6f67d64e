"""A training loop that stretches or repeats the policy's action is refused, and one that only explores is not."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Echo
from tests.training import QuietClimber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


class Explores(QuietClimber):
    def __init__(self, seed, scale=1.0, repeats=1, drift=0.0, epsilon=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.net, self.env = nn.Sequential(nn.Linear(3, 1), nn.Tanh()), gym.make("Pendulum-v1")
        self.obs, self.noise, self.generator = self.env.reset(seed=seed)[0], 0.0, np.random.default_rng(seed)
        self.scale, self.repeats, self.drift, self.epsilon = scale, repeats, drift, epsilon

    def training_step(self, batch, batch_idx):
        for _ in range(4):
            self.noise = self.drift * self.noise + self.generator.normal(0, 0.2, 1)
            action = self.scale * self.net(torch.tensor(self.obs)).detach().numpy() + self.noise
            action = self.generator.uniform(-2, 2, 1) if self.generator.random() < self.epsilon else action
            for _ in range(self.repeats):
                self.obs = self.env.step(action.clip(-2, 2))[0]
        return super().training_step(batch, batch_idx)


def train(module, env="Pendulum-v1", policy="net"):
    return fit(module, callback(env, policy=policy, max_episode_steps=5), max_steps=20).logger.column("eval/failed")


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_that_stretches_is_refused_and_the_advice_works(seed):
    with pytest.raises(EvalError, match=r"Training stretches.*loop_actions"):
        train(Explores(seed, scale=2.0))
    assert train(Explores(seed, scale=2.0), policy=lambda module: lambda obs: 2 * module.net(obs)) == [0, 0]


def test_a_loop_that_clips_before_it_stretches_is_refused():
    module = Explores(0, scale=2.0)
    module.net[1] = nn.Hardtanh()
    module.net[0].weight.data *= 2
    with pytest.raises(EvalError, match="Training stretches"):
        train(module, policy=lambda module: module.net[0])


def test_a_stretch_that_shows_only_once_the_policy_has_learned_is_pointed_out_then():
    class Learns(Explores):
        def on_train_batch_start(self, *_):
            self.net[0].weight.data.zero_()
            self.net[0].bias.data.fill_(self.global_step > 80)

    with pytest.warns(UserWarning, match="Training stretches"):
        fit(Learns(0, scale=2.0), callback("Pendulum-v1", policy="net", max_episode_steps=5), max_steps=200)


class DrawsFromABeta(Explores):
    def beta(self, obs):
        return torch.distributions.Beta(2 + self.net(obs), 2 - self.net(obs))

    def training_step(self, batch, batch_idx):
        for _ in range(4):
            sample = self.beta(torch.tensor(self.obs)).sample().numpy()
            self.obs = self.env.step(self.scale * sample - self.scale // 2)[0]
        return QuietClimber.training_step(self, batch, batch_idx)


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_that_rescales_a_bounded_distribution_is_refused_and_the_advice_works(seed):
    assert train(DrawsFromABeta(seed, scale=1), policy="beta") == [0, 0]
    with pytest.raises(EvalError, match=r"`4 \* action - 2` outside torch.*loop_actions"):
        train(DrawsFromABeta(seed, scale=4), policy="beta")
    assert train(DrawsFromABeta(seed, scale=4), policy=lambda m: lambda obs: -2 + 4 * m.beta(obs).mode) == [0, 0]


def test_a_loop_that_repeats_is_refused_and_the_advice_works():
    class Thrice(gym.Wrapper):
        def step(self, action):
            steps = [self.env.step(action) for _ in range(3)]
            return steps[-1][0], sum(step[1] for step in steps), *steps[-1][2:]

    with pytest.raises(EvalError, match=r"each action for 3 steps.*loop_actions"):
        train(Explores(0, repeats=3))
    assert train(Explores(0, repeats=3), env=lambda: Thrice(gym.make("Pendulum-v1"))) == [0, 0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("exploration", [{}, {"drift": 0.85}, {"drift": 0.99}, {"epsilon": 0.3}])
def test_exploration_is_not_taken_for_a_stretch_or_a_repeat(seed, exploration):
    assert train(Explores(seed, **exploration)) == [0, 0]


def test_a_memory_that_counts_rows_for_steps_is_refused_and_the_advice_works():
    class Clock:
        def reset(self):
            self.t = 0

        def __call__(self, obs):
            self.t += len(obs)
            return obs * self.t

    with pytest.raises(EvalError, match="batched=False"):
        evaluate(Clock(), Echo, env_kwargs={"length": 3})
    assert evaluate(Clock(), Echo, env_kwargs={"length": 3}, batched=False).metrics["avg_reward"] == 6
