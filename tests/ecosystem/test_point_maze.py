"""Gymnasium-Robotics' PointMaze with fixed goals, held to a plain loop."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import evaluate
from tests.fakes import SEED

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
GOALS = {
    "ahead": {"reset_cell": (1, 1), "goal_cell": (1, 3)},
    "behind_the_wall": {"reset_cell": (1, 1), "goal_cell": (3, 1)},
    "down": {"reset_cell": (1, 3), "goal_cell": (3, 3)},
}


def beeline(obs):
    return (5 * (obs["desired_goal"] - obs["achieved_goal"]) - obs["observation"][..., 2:]).clamp(-1, 1)


def own_episode(index, options, **keywords):
    env, rewards, done = gym.make(MAZE, **keywords), [], False
    observation, _ = env.reset(seed=SEED + index, options=options)
    while not done:
        action = beeline({key: torch.tensor(value).float() for key, value in observation.items()})
        observation, reward, terminated, truncated, info = env.step(action.numpy())
        rewards.append(reward)
        done = terminated or truncated
    return pytest.approx(sum(rewards)), len(rewards), info["success"]


def outcomes(result):
    return [(each.reward, each.length, each.success) for each in result.episodes]


def test_a_list_of_options_gives_each_episode_its_goal():
    goals, keywords = list(GOALS.values()), {"reward_type": "dense"}
    result = evaluate(beeline, MAZE, env_kwargs=keywords, reset_options=goals, num_episodes=6, num_envs=2)
    assert outcomes(result) == [own_episode(index, goals[index % 3], **keywords) for index in range(6)]
    assert result.metrics["success_rate"] == pytest.approx(2 / 3)


def test_goals_as_tasks_are_scored_by_name():
    tasks, keywords = {name: {"reset_options": goal} for name, goal in GOALS.items()}, {"continuing_task": False}
    result = evaluate(beeline, MAZE, env_kwargs=keywords, tasks=tasks, num_episodes=3)
    assert outcomes(result) == [own_episode(index, goal, **keywords) for goal in GOALS.values() for index in range(3)]
    assert [result.metrics[f"{name}/success_rate"] for name in GOALS] == [1, 0, 1]
    assert np.unique([each.length for each in result.episodes]).size > 3  # The seed moves a goal within its cell.
