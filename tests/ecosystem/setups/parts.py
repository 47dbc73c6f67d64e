"""What the set-ups have in common, and the evaluation never meets."""

import gymnasium as gym
import numpy as np
from torch import nn
from torch.utils.data import IterableDataset


def mlp(inputs, outputs, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, 32), activation(), nn.Linear(32, outputs))


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def demonstrations(episodes=3):
    """Pendulum's observations, actions and rewards as `[episodes, 200, ...]`, under a controller that damps it."""
    env, steps = gym.make("Pendulum-v1"), []
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for _ in range(200):
            action = np.clip(-0.5 * observation[2:] - observation[1], -2, 2)
            following, reward, *_ = env.step(action)
            steps.append((observation, action, reward))
            observation = following
    columns = (np.array(column, np.float32) for column in zip(*steps, strict=True))
    return [column.reshape(episodes, 200, -1) for column in columns]
