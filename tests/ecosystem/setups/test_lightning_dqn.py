"""Lightning's DQN template: a plain `Agent` holds the env and picks epsilon-greedily, and `forward` gives Q-values."""

import random
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from rl_eval_callback import EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import Stream, mlp


class Agent:
    def __init__(self, env, buffer):
        self.env, self.buffer = env, buffer
        self.reset()

    def reset(self):
        self.state, _ = self.env.reset()

    def get_action(self, net, epsilon, device):
        if random.random() < epsilon:
            return self.env.action_space.sample()
        _, action = torch.max(net(torch.tensor(self.state[None], device=device)), dim=1)
        return int(action.item())

    @torch.no_grad()
    def play_step(self, net, epsilon, device="cpu"):
        action = self.get_action(net, epsilon, device)
        following, reward, terminated, truncated, _ = self.env.step(action)
        self.buffer.append((self.state, np.int64(action), np.float32(reward), terminated, following))
        self.state = following
        if terminated or truncated:
            self.reset()


class DQN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.env, self.buffer = gym.make("CartPole-v1"), deque(maxlen=200)
        self.env.reset(seed=0)
        self.env.action_space.seed(0)
        random.seed(0)
        self.net, self.target_net = mlp(4, 2), mlp(4, 2)
        self.agent = Agent(self.env, self.buffer)
        for _ in range(100):
            self.agent.play_step(self.net, epsilon=1.0)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        self.agent.play_step(self.net, max(0.05, 1 - self.global_step / 20), self.device)
        if self.global_step % 10 == 0:
            self.target_net.load_state_dict(self.net.state_dict())
        states, actions, rewards, dones, following = batch
        target = rewards + 0.99 * self.target_net(following).max(1)[0].detach() * ~dones
        return (self.net(states).gather(1, actions[:, None])[:, 0] - target).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 1e-2)

    def train_dataloader(self):
        return DataLoader(Stream(lambda: iter(random.sample(self.buffer, 64))), batch_size=16)


def test_it_runs_at_once_and_plays_greedily():
    module = DQN()
    result = fit(module, RLEvalCallback("CartPole-v1", num_episodes=EPISODES), steps=150, package=pl)
    greedy = acting(lambda obs: module.net(torch.tensor(obs)).argmax().item())
    assert_scores(result, plain_loop(lambda: gym.make("CartPole-v1"), greedy))


def test_its_agent_is_refused_without_offering_the_method_that_needs_epsilon():
    with pytest.raises(EvalError, match="Name what acts in `policy`: the network itself"):
        fit(DQN(), RLEvalCallback("CartPole-v1", policy="agent"), package=pl)
