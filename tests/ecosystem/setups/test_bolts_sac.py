"""Bolts' SAC: `forward` samples, and the squashed Gaussian inherits a `mode` that is not squashed."""

import random

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from rl_eval_callback import EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import Stream, mlp


class SquashedNormal(torch.distributions.MultivariateNormal):
    def __init__(self, action_bias, action_scale, **arguments):
        super().__init__(**arguments)
        self.action_bias, self.action_scale = action_bias, action_scale

    def rsample(self, sample_shape=()):
        return self.action_scale * super().rsample(sample_shape).tanh() + self.action_bias


class Policy(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.action_bias = torch.from_numpy((space.high + space.low) / 2)
        self.action_scale = torch.from_numpy((space.high - space.low) / 2)
        self.shared_net = nn.Sequential(nn.Linear(3, 32), nn.ReLU())
        self.mean_layer, self.logstd_layer = nn.Linear(32, 1), nn.Linear(32, 1)

    def forward(self, x):
        x = self.shared_net(x.float())
        scale = torch.diag_embed(self.logstd_layer(x).clamp(-20, 2).exp())
        return SquashedNormal(self.action_bias, self.action_scale, loc=self.mean_layer(x), scale_tril=scale)

    def get_action(self, x):
        return self.action_scale * self.mean_layer(self.shared_net(x.float())).tanh() + self.action_bias


class Agent:
    def __init__(self, net):
        self.net = net

    def __call__(self, state, device):
        return list(self.net(torch.tensor(state[None], device=device)).sample().cpu().numpy())

    def get_action(self, state, device):
        return [self.net.get_action(torch.tensor(state[None], device=device)).cpu().numpy()]


class SAC(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.env, self.test_env = gym.make("Pendulum-v1"), gym.make("Pendulum-v1")
        self.policy, self.q = Policy(self.env.action_space), mlp(4, 1)
        self.agent, self.buffer, self.total_steps = Agent(self.policy), [], 0
        self.state, _ = self.env.reset(seed=0)
        random.seed(0)

    def forward(self, x):
        return self.policy(x).sample()

    def play(self):
        (action,) = self.agent(self.state, self.device)
        following, reward, _, truncated, _ = self.env.step(action)
        self.buffer.append((self.state, action, np.float32(reward)))
        self.state = self.env.reset()[0] if truncated else following

    def train_batch(self):
        while True:
            self.total_steps += 1
            self.play()
            yield from random.sample(self.buffer, 16)

    def training_step(self, batch):
        states, actions, rewards = batch
        policy_loss = -self.q(torch.cat([states, self.policy(states).rsample()], 1)).mean()
        q_loss = (self.q(torch.cat([states, actions], 1))[:, 0] - rewards).square().mean()
        for optimizer, loss in zip(self.optimizers(), (policy_loss, q_loss), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters(), 3e-3) for network in (self.policy, self.q)]

    def train_dataloader(self):
        for _ in range(32):
            self.play()
        return DataLoader(Stream(self.train_batch), batch_size=16)


def test_the_module_itself_is_refused_since_it_samples():
    with pytest.raises(EvalError, match=r"samples its actions\. Name its deterministic method in `policy`"):
        fit(SAC(), RLEvalCallback("Pendulum-v1", num_episodes=EPISODES))


@pytest.mark.parametrize("policy", ["policy", "policy.get_action", "policy.forward"])
def test_its_policy_plays_the_squashed_mean(policy):
    module = SAC()
    result = fit(module, RLEvalCallback("Pendulum-v1", policy=policy, num_episodes=EPISODES))
    greedy = acting(lambda obs: module.agent.get_action(obs, "cpu")[0][0])
    assert_scores(result, plain_loop(lambda: gym.make("Pendulum-v1"), greedy))
