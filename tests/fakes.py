"""Envs and policies whose scores can be worked out by hand, and the plain loop that everything is held to."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import nn

MODES = list(AutoresetMode)
SEED = 1_000_000


class Corridor(gym.Env):
    """Seed `s` gives `lengths[s % len(lengths)]` steps of reward 1. It observes (step, length)."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, lengths=(3,), info=None, reset_info=None):
        self.lengths, self.info, self.reset_info = lengths, info, reset_info
        self.closed, self.total_steps, self.seeds = False, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.t, self.length = 0, 2 if seed is None else self.lengths[seed % len(self.lengths)]
        return self.observe(), dict(self.reset_info or {})

    def step(self, action):
        assert self.t < self.length, "a finished env was stepped"
        self.t += 1
        self.total_steps += 1
        return self.observe(), 1.0, self.t == self.length, False, self.info(self.t, self.length) if self.info else {}

    def observe(self):
        return np.array([self.t, min(self.length, 1e6)], np.float32)

    def close(self):
        self.closed = True


class Echo(gym.Env):
    """Always observes `value`, and pays the action. So the return shows what the policy saw, and its weights."""

    action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, value=1.0, length=1):
        self.value, self.length, self.closed = value, length, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array([self.value], np.float32), {}

    def step(self, action):
        self.t += 1
        return np.array([self.value], np.float32), float(action[0]), self.t >= self.length, False, {}

    def close(self):
        self.closed = True


class Seeded(gym.ObservationWrapper):
    """Adds a seeded trifle to what is observed, so that the episodes are not all one."""

    def observation(self, observation):
        return observation + np.float32(self.np_random.uniform(0, 1e-3))


class Spaces(gym.Env):
    """Three steps in any pair of spaces. It checks each action, and keeps it in `played`."""

    def __init__(self, action_space=None, observation_space=None, played=None):
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.observation_space = observation_space or gym.spaces.Box(-1, 1, (3,))
        self.played = [] if played is None else played

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.played.append(action)
        self.t += 1
        return self.observation, 1.0, self.t == 3, False, {}


class TensorCorridor:
    """`Corridor` in EmbodiChain's manner: tensors, a same-step reset that it does not declare, reused buffers."""

    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs=4, lengths=(3,), info=None, shape=None, device="cpu"):
        self.num_envs, self.lengths, self.info, self.device = num_envs, lengths, info, device
        self.shape = shape or (lambda observations: observations)
        self.reward = torch.ones(num_envs, device=device)
        self.done = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        assert not options, "a partial reset was asked for"
        lengths = [self.lengths[(seed + row) % len(self.lengths)] for row in range(self.num_envs)]
        self.length = torch.tensor(lengths, device=self.device)
        self.t = torch.zeros_like(self.length)
        return self.observe(), {}

    def step(self, actions):
        assert actions.device == self.t.device
        self.t += 1
        self.done.copy_(self.t == self.length)
        info = self.info(self.t, self.length) if self.info else {}
        self.t, self.length = self.t.masked_fill(self.done, 0), self.length.masked_fill(self.done, 2)
        return self.observe(), self.reward, self.done, torch.zeros_like(self.done), info

    def observe(self):
        return self.shape(torch.stack([self.t, self.length], 1).float())


class Opaque(gym.vector.VectorWrapper):
    """A vector wrapper that cannot be seen through, so that the env is stepped as a whole."""

    def step(self, actions):
        return self.env.step(actions)


class Spy(gym.Env):
    """Keeps what it is called with. It passes for an env, since the journal would put a policy's own list back."""

    def __init__(self):
        self.seen = []

    def __call__(self, value):
        self.seen.append(value)


def sync(make, rows=2, mode=AutoresetMode.NEXT_STEP):
    return gym.vector.SyncVectorEnv([make] * rows, autoreset_mode=mode)


def zeros(observations):
    return torch.zeros(len(observations), dtype=torch.int64)


def identity(observations):
    return observations


class Actor(nn.Module):
    """On `Echo` it scores its weight, or `scores[weight]`."""

    def __init__(self, scores=None):
        super().__init__()
        self.weight, self.scores = nn.Parameter(torch.zeros(())), scores

    def forward(self, obs):
        return obs * (self.weight if self.scores is None else self.scores.get(round(self.weight.item()), 0.0))


def mlp(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


def plain_loop(make_env, act, episodes, seed=SEED, cap=30_000):
    """(return, length) of each episode, one at a time, each on a new env. `act` takes one observation."""
    records = []
    for index in range(episodes):
        env = make_env()
        observation, _ = env.reset(seed=seed + index)
        total, length, done = 0.0, 0, False
        while not done and length < cap:
            with torch.no_grad():
                action = act(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, length, done = total + float(reward), length + 1, terminated or truncated
        env.close()
        records.append((total, length))
    return records


def records(result):
    return [(episode.reward, episode.length) for episode in result.episodes]
