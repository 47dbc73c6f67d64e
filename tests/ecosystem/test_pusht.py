"""PushT with a chunking policy, held to a plain loop. Papers report the mean of each episode's highest step reward."""

from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import evaluate
from tests.fakes import SEED

PUSHT, EPISODES, HORIZON, PLAYED = "gym_pusht:gym_pusht/PushT-v0", 5, 16, 8
METRICS = {"max_step_reward": lambda episode: episode["reward"].max()}


def head_for(agent, target):
    """A line of waypoints, which allows for the agent's speed. Exact in any batch, since contacts are chaotic."""
    start, ahead = 2 * agent[:, 1:] - agent[:, :1], torch.arange(1, HORIZON + 1)[:, None] / 8
    return (start + ahead * (target[:, None] - start)).clamp(0, 512)


def from_state(history):
    return head_for(history[..., :2], history[:, -1, 2:4])


def from_pixels(history):
    """The block is the one grey thing in the picture."""
    red, green, blue = history["pixels"][:, -1].long().unbind(-1)
    block = (red < 160) & (green - red < 30) & (blue - red < 50)
    centre = torch.stack([(block.sum(axis) * torch.arange(96)).sum(1) for axis in (1, 2)], 1)
    return head_for(history["agent_pos"], centre / block.sum((1, 2))[:, None].clamp(min=1) * 512 / 96)


def as_batch(history):
    if isinstance(history[0], dict):
        return {key: as_batch([each[key] for each in history]) for key in history[0]}
    batch = torch.tensor(np.array(history))[None]
    return batch.float() if batch.is_floating_point() else batch


def own_loop(policy, **keywords):
    found = []
    for index in range(EPISODES):
        env, queue, rewards, done = gym.make(PUSHT, disable_env_checker=True, **keywords), [], [], False
        history = deque([env.reset(seed=SEED + index)[0]] * 2, maxlen=2)
        while not done:
            queue = queue or list(policy(as_batch(history))[0, :PLAYED].numpy())
            observation, reward, terminated, truncated, info = env.step(queue.pop(0))
            history.append(observation)
            rewards.append(reward)
            done = terminated or truncated
        found.append((sum(rewards), len(rewards), max(rewards), info["coverage"], info["is_success"]))
    return np.array(found)


@pytest.mark.parametrize(
    ("policy", "keywords"),
    [(from_state, {}), (from_pixels, {"obs_type": "pixels_agent_pos", "max_episode_steps": 60})],
    ids=["state", "pixels"],
)
def test_chunks_and_the_highest_step_reward_are_the_plain_loops(policy, keywords):
    settings = {"n_obs_steps": 2, "n_action_steps": PLAYED, "episode_metrics": METRICS, "info_keys": ["coverage"]}
    result = evaluate(policy, PUSHT, env_kwargs=keywords, num_episodes=EPISODES, num_envs=2, **settings)
    found = [(e.reward, e.length, e.info["max_step_reward"], e.info["coverage"], e.success) for e in result.episodes]
    expected = own_loop(policy, **keywords)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert result.metrics["metrics/max_step_reward"] == pytest.approx(expected[:, 2].mean())
    assert (expected[:, 2] > expected[:, 3] + 0.1).any()  # The block was pushed over the goal and on.
