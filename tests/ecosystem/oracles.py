"""Plain loops, one episode at a time, in each library's own terms. Each gives (return, length) pairs."""

import envpool
import numpy as np
import torch
from torchrl.envs import ExplorationType, set_exploration_type

from tests.fakes import SEED


def lean(observations):
    """Pushes a CartPole the way its pole leans. The episodes differ in length, and no rounding can change them."""
    return (observations[..., 2] > 0) * 1


def torchrl_loop(make_env, policy, episodes):
    scores = []
    for index in range(episodes):
        env = make_env()
        env.set_seed(SEED + index)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            rollout = env.rollout(1000, policy)
        env.close()
        scores.append((rollout["next", "reward"].double().sum().item(), len(rollout)))
    return scores


def envpool_loop(task, act, episodes, **options):
    scores = []
    for index in range(episodes):
        pool = envpool.make_gymnasium(task, num_envs=1, seed=SEED + index, **options)
        observations, _ = pool.reset()
        rewards, done = [], False
        while not done:
            observations, reward, terminated, truncated, _ = pool.step(np.asarray(act(observations)))
            rewards.append(float(reward[0]))
            done = terminated[0] or truncated[0]
        scores.append((sum(rewards), len(rewards)))
    return scores


def assert_close(found, expected):
    """For networks, whose last bits depend on the size of the batch."""
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
