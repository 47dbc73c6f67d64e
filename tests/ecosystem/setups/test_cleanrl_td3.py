"""CleanRL's TD3: random actions at first, then noise from torch on the scaled action, clipped in NumPy."""

import copy
import random

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from rl_eval_callback import RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import mlp


def make_env(env_id, seed):
    def thunk():
        env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
        env.action_space.seed(seed)
        return env

    return thunk


class Actor(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.fc, self.fc_mu = nn.Linear(3, 32), nn.Linear(32, 1)
        self.register_buffer("action_scale", torch.tensor((space.high - space.low) / 2))
        self.register_buffer("action_bias", torch.tensor((space.high + space.low) / 2))

    def forward(self, x):
        return self.fc_mu(self.fc(x).relu()).tanh() * self.action_scale + self.action_bias


class TD3(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.envs = gym.vector.SyncVectorEnv([make_env("Pendulum-v1", 1)])
        self.envs.single_observation_space.dtype = np.float32
        self.actor, self.qf = Actor(self.envs.single_action_space), mlp(4, 1)
        self.target_actor, self.buffer, self.env_steps = copy.deepcopy(self.actor), [], 0
        self.obs, _ = self.envs.reset(seed=1)
        random.seed(1)

    def training_step(self, _):
        space = self.envs.single_action_space
        if self.env_steps < 25:
            actions = np.array([space.sample()])
        else:
            with torch.no_grad():
                actions = self.actor(torch.Tensor(self.obs))
                actions += torch.normal(0, self.actor.action_scale * 0.1)
                actions = actions.cpu().numpy().clip(space.low, space.high)
        following, rewards, *_ = self.envs.step(actions)
        self.buffer.append((self.obs, actions, rewards, following))
        self.obs, self.env_steps = following, self.env_steps + 1
        if self.env_steps > 25:
            self.learn(*(torch.Tensor(np.concatenate(x)) for x in zip(*random.sample(self.buffer, 16), strict=True)))

    def learn(self, obs, actions, rewards, following):
        actor_optimizer, q_optimizer = self.optimizers()
        target = rewards + 0.9 * self.qf(torch.cat([following, self.target_actor(following)], 1))[:, 0].detach()
        self.descend(q_optimizer, (self.qf(torch.cat([obs, actions], 1))[:, 0] - target).square().mean())
        if self.env_steps % 2 == 0:
            self.descend(actor_optimizer, -self.qf(torch.cat([obs, self.actor(obs)], 1)).mean())
            for weight, slow in zip(self.actor.parameters(), self.target_actor.parameters(), strict=True):
                slow.data.lerp_(weight.data, 0.005)

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters(), 3e-3) for network in (self.actor, self.qf)]


def test_it_runs_at_once_and_plays_without_the_noise():
    module, schedule = TD3(), {"step_counter": "env_steps", "every_n_steps": 30}
    result = fit(module, RLEvalCallback("Pendulum-v1", policy="actor", num_episodes=EPISODES, **schedule), range(100))
    noiseless = acting(lambda obs: module.actor(torch.Tensor(obs)).numpy())
    assert_scores(result, plain_loop(lambda: gym.make("Pendulum-v1"), noiseless))
