"""CleanRL's Atari DQN: a lost life ends training's episode, rewards are clipped, and the network divides by 255."""

import random

import ale_py
import gymnasium as gym
import lightning as L
import numpy as np
import torch
from stable_baselines3.common import atari_wrappers as atari
from torch import nn

from rl_eval_callback import RLEvalCallback
from tests.ecosystem.setups.oracle import SEED, assert_scores, fit

gym.register_envs(ale_py)


def make_env():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("SpaceInvadersNoFrameskip-v4"))
    env = atari.MaxAndSkipEnv(atari.NoopResetEnv(env, noop_max=30), skip=4)
    env = atari.ClipRewardEnv(atari.FireResetEnv(atari.EpisodicLifeEnv(env)))
    env = gym.wrappers.GrayscaleObservation(gym.wrappers.ResizeObservation(env, (84, 84)))
    return gym.wrappers.FrameStackObservation(env, 4)


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(4, 2, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(200, 6))

    def forward(self, x):
        return self.network(x / 255.0)


class DQN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.envs, self.q_network = gym.vector.SyncVectorEnv([make_env]), QNetwork()
        self.envs.single_action_space.seed(1)
        self.obs, _ = self.envs.reset(seed=1)
        random.seed(1)

    def training_step(self, _):
        q_values = self.q_network(torch.Tensor(self.obs))
        if random.random() < 0.3:
            actions = np.array([self.envs.single_action_space.sample()])
        else:
            actions = torch.argmax(q_values, dim=1).cpu().numpy()
        self.obs, rewards, *_ = self.envs.step(actions)
        target = rewards[0] + 0.99 * self.q_network(torch.Tensor(self.obs)).max().detach()
        return (q_values[0, actions[0]] - target).square()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def whole_game(q_network, seed):
    """As CleanRL evaluates: play on over the lost lives, until the statistics wrapper reports the game."""
    env = make_env()
    obs, info = env.reset(seed=seed)
    while "episode" not in info:
        obs, _, terminated, truncated, info = env.step(q_network(torch.Tensor(obs)[None]).argmax().item())
        if terminated or truncated:
            obs, _ = env.reset()
    return info["episode"]["r"], info["episode"]["l"]


def test_it_runs_at_once_and_scores_whole_games_in_the_games_own_points():
    module = DQN()
    result = fit(module, RLEvalCallback(make_env, policy="q_network", num_episodes=1), range(100))
    points, frames = whole_game(module.q_network, SEED)
    assert points > 0
    assert_scores(result, [(points, frames)])
