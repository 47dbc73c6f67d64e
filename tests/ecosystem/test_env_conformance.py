"""What every env family must do. Five episodes on three rows leave a round unfilled."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from torchrl.envs import GymEnv, ParallelEnv, RewardScaling, RewardSum, SerialEnv, StepCounter, TransformedEnv

from rl_eval_callback import Evaluator, evaluate
from tests.ecosystem.oracles import envpool_loop, lean, torchrl_loop
from tests.ecosystem.stand_ins import IsaacLike, MjlabLike, RslRl2Wrapper, RslRlWrapper, approach, point_loop
from tests.fakes import SEED, plain_loop, records

EPISODES, ROWS = 5, 3
cartpole = partial(gym.make, "CartPole-v1")
torchrl_cartpole = partial(GymEnv, "CartPole-v1")
# The default, a fork server, imports torch again in every sub-env.
forked = partial(SubprocVecEnv, start_method="fork")


class Family(NamedTuple):
    make: Callable
    oracle: Callable = lambda: plain_loop(cartpole, lean, EPISODES)
    policy: Callable = lean


def lean_one_hot(tensordict):
    return tensordict.set("action", torch.nn.functional.one_hot(lean(tensordict["observation"]), 2))


def torchrl_oracle():
    return torchrl_loop(torchrl_cartpole, lean_one_hot, EPISODES)


def torchrl_rows_oracle():
    """A batch derives its rows' seeds from its own, each from the one before."""
    scores = []
    for first in range(0, EPISODES, ROWS):
        seed = SEED + first
        for _ in range(ROWS):
            env = torchrl_cartpole()
            seed = env.set_seed(seed)
            steps = len(env.rollout(1000, lean_one_hot))
            scores.append((float(steps), steps))
    return scores[:EPISODES]


def pool(num_envs, seed):
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)


def with_training_transforms(env):
    return (
        TransformedEnv(env)
        .append_transform(RewardScaling(0.0, 0.1))
        .append_transform(RewardSum())
        .append_transform(StepCounter())
    )


def halved(env):
    return gym.wrappers.ClipReward(env, 0, 0.5)


def pool_oracle():
    return envpool_loop("CartPole-v1", lean, EPISODES)


def point_oracle():
    return point_loop(lambda: lambda observations: approach(observations["policy"]), EPISODES, ROWS, SEED)


FAMILIES = {
    "gymnasium": Family(cartpole),
    "gymnasium sync": Family(lambda: gym.vector.SyncVectorEnv([cartpole] * ROWS)),
    "gymnasium async": Family(lambda: gym.vector.AsyncVectorEnv([cartpole] * ROWS)),
    "sb3 dummy": Family(lambda: DummyVecEnv([cartpole] * ROWS)),
    "sb3 subproc": Family(lambda: forked([cartpole] * ROWS)),
    "sb3 normalized reward": Family(lambda: VecNormalize(VecMonitor(DummyVecEnv([cartpole] * ROWS)), norm_obs=False)),
    "sb3 dummy clipped": Family(lambda: make_vec_env(cartpole, ROWS, wrapper_class=halved)),
    "sb3 subproc clipped": Family(lambda: make_vec_env(cartpole, ROWS, wrapper_class=halved, vec_env_cls=forked)),
    "torchrl": Family(torchrl_cartpole, torchrl_oracle),
    "torchrl categorical": Family(lambda: torchrl_cartpole(categorical_action_encoding=True), torchrl_oracle),
    "torchrl scaled reward": Family(lambda: with_training_transforms(torchrl_cartpole()), torchrl_oracle),
    "torchrl serial": Family(lambda: with_training_transforms(SerialEnv(ROWS, torchrl_cartpole)), torchrl_rows_oracle),
    "torchrl parallel": Family(
        lambda: ParallelEnv(ROWS, torchrl_cartpole, mp_start_method="fork"), torchrl_rows_oracle
    ),
    "envpool": Family(pool, pool_oracle),
    "envpool normalized reward": Family(
        lambda num_envs, seed: gym.wrappers.vector.NormalizeReward(pool(num_envs, seed)), pool_oracle
    ),
    "isaac lab": Family(lambda: gym.wrappers.OrderEnforcing(IsaacLike(ROWS)), point_oracle, approach),
    "mjlab": Family(lambda: MjlabLike(ROWS), point_oracle, approach),
    "rsl_rl": Family(lambda: RslRlWrapper(MjlabLike(ROWS)), point_oracle, approach),
    "rsl_rl 2": Family(lambda: RslRl2Wrapper(IsaacLike(ROWS)), point_oracle, approach),
    "finite horizon": Family(lambda: RslRlWrapper(MjlabLike(ROWS, is_finite_horizon=True)), point_oracle, approach),
}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
pytestmark = pytest.mark.filterwarnings("error:.*(ignores its reset seed|seeds are fixed|already returned terminated)")


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_all():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


@every_family
def test_each_evaluation_gives_the_plain_loops_scores(family):
    expected = family.oracle()
    assert len({length for _, length in expected}) > 1
    with Evaluator(family.make, num_episodes=EPISODES, num_envs=ROWS) as evaluator:
        assert records(evaluator.evaluate(family.policy)) == expected
        assert records(evaluator.evaluate(family.policy)) == expected


@every_family
def test_capped_episodes_are_scored_and_the_generators_stay_put(family):
    seed_all()
    undisturbed = draws()
    seed_all()
    result = evaluate(family.policy, family.make, num_episodes=EPISODES, num_envs=ROWS, max_episode_steps=3)
    assert draws() == undisturbed
    assert [(episode.length, episode.ended) for episode in result.episodes] == [(3, "capped")] * EPISODES
    assert family.policy is not lean or result.returns.tolist() == [3.0] * EPISODES


@pytest.mark.parametrize("name", ["sb3 dummy clipped", "torchrl serial", "envpool"])
def test_a_worker_gives_the_same_scores(name):
    family = FAMILIES[name]
    result = evaluate(family.policy, family.make, num_episodes=EPISODES, num_envs=ROWS, num_workers=1)
    assert records(result) == family.oracle()


@pytest.mark.parametrize("name", ["isaac lab", "mjlab", "rsl_rl", "finite horizon"])
def test_time_outs_are_told_from_terminations(name):
    result = evaluate(approach, FAMILIES[name].make, num_episodes=12)
    assert {episode.ended for episode in result.episodes if episode.length < 12} == {"terminated"}
    assert "truncated" in {episode.ended for episode in result.episodes if episode.length == 12}
