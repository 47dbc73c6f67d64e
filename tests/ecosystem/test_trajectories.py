"""Other libraries' batched envs give the trajectories of single envs, up to the last observation."""

import math
from functools import partial

import envpool
import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from torchrl.envs import GymEnv

from rl_eval_callback import EvalError, evaluate
from tests.fakes import zeros

pytestmark = pytest.mark.filterwarnings("error:The env may reset")
SETTINGS = {"num_episodes": 4, "num_envs": 2, "epsilon": 0.5, "trajectories": True}
BATCHED = {
    "SB3": (lambda num_envs: DummyVecEnv([partial(gym.make, "CartPole-v1")] * num_envs), zeros),
    "EnvPool": (lambda num_envs, seed: envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed), zeros),
    "TorchRL": (
        lambda: GymEnv("CartPole-v1"),
        lambda each: zeros(each["observation"] if hasattr(each, "keys") else each),
    ),
}


@pytest.mark.parametrize("library", BATCHED)
def test_the_pole_has_fallen_in_the_last_observation_and_the_random_actions_are_the_same(library):
    env, policy = BATCHED[library]
    singles = evaluate(zeros, "CartPole-v1", **SETTINGS).trajectories
    for steps, single in zip(evaluate(policy, env, **SETTINGS).trajectories, singles, strict=True):
        after = steps["next_observation"]
        angles = (after if isinstance(after, torch.Tensor) else after["observation"])[:, 2]
        assert (
            (angles.abs() > math.radians(12)).tolist() == steps["terminated"].tolist() == [0] * (len(steps) - 1) + [1]
        )
        assert steps["action"][: len(single)].tolist() == single["action"][: len(steps)].tolist()


def test_steps_whose_rewards_are_not_the_scored_ones_are_refused():
    def make():
        return DummyVecEnv([lambda: gym.wrappers.ClipReward(Monitor(gym.make("CartPole-v1")), 0, 0.5)] * 2)

    with pytest.raises(EvalError, match="`trajectories` cannot hold it by step"):
        evaluate(zeros, make, trajectories=True)
