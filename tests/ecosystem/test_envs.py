"""What is particular to SB3's, TorchRL's and EnvPool's envs."""

from functools import partial

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict.nn import TensorDictModule
from torchrl.envs import (
    Compose,
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    PendulumEnv,
    RewardClipping,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.ecosystem.oracles import lean, torchrl_loop
from tests.fakes import Corridor, plain_loop, records, zeros

cartpole = partial(gym.make, "CartPole-v1")
clipped = partial(gym.wrappers.ClipReward, min_reward=0, max_reward=0.5)


def test_sb3_success_and_time_limits_are_read_on_the_last_step():
    def make():
        return gym.wrappers.TimeLimit(Corridor((2, 9), lambda t, length: {"is_success": t == length}), 4)

    result = evaluate(zeros, DummyVecEnv([make] * 2), num_episodes=2)
    assert [(each.ended, each.success) for each in result.episodes] == [("terminated", True), ("truncated", False)]


def test_sb3_box2d_envs_are_built_afresh():
    def gait(observations):
        return (observations[..., 4:8] > 0.1) * -2.0 + 1

    walker = partial(gym.make, "BipedalWalker-v3", max_episode_steps=150)
    result = evaluate(gait, lambda: DummyVecEnv([walker] * 2), num_episodes=6)
    expected = plain_loop(walker, lambda observation: gait(observation).astype(np.float32), 6)
    np.testing.assert_allclose(records(result), expected, rtol=1e-6)  # DummyVecEnv rounds rewards to float32.


def test_a_stateless_torchrl_env_is_given_its_own_state_back():
    def make():
        return TransformedEnv(PendulumEnv(), StepCounter(20))

    policy = TensorDictModule(lambda speed: -speed[..., None], ["thdot"], ["action"])
    result = evaluate(policy, make, num_episodes=3)
    assert records(result) == torchrl_loop(make, policy, 3)
    assert {episode.ended for episode in result.episodes} == {"truncated"}


def test_torchrl_frames_skipped_before_the_clipping_all_count():
    def make():
        return TransformedEnv(GymWrapper(Corridor((6,))), Compose(FrameSkipTransform(2), RewardClipping(0, 0.5)))

    # TorchRL seeds with one reset and starts with another, for which a Corridor is two steps long.
    assert records(evaluate(zeros, make, num_episodes=1)) == [(2.0, 1)]


def test_envpool_steps_only_unfinished_rows():
    rows_stepped = []

    def make(num_envs, seed):
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)
        send = pool.send
        pool.send = lambda actions, ids: (rows_stepped.append(len(actions)), send(actions, ids))
        return pool

    result = evaluate(lean, make, num_episodes=8)
    assert sum(rows_stepped) == result.lengths.sum() < 8 * result.lengths.max()


def test_a_pool_that_we_cannot_seed_is_reported_and_repeats_no_round():
    make = partial(envpool.make_gymnasium, "Pendulum-v1", num_envs=2)
    with Evaluator(make, num_episodes=6) as evaluator, pytest.warns(UserWarning, match="ignores its reset seed"):
        result = evaluator.evaluate(lambda observations: torch.zeros(2, 1))
    assert len(set(result.returns)) == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda render_mode: DummyVecEnv([partial(cartpole, render_mode=render_mode)] * 2),
        lambda render_mode: GymEnv("CartPole-v1", render_mode=render_mode),
        lambda render_mode, seed: envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=seed, render_mode=render_mode),
    ],
    ids=["sb3", "torchrl", "envpool"],
)
def test_filming_leaves_the_scores_alone(make):
    filmed = evaluate(lean, make, num_episodes=2, num_videos=1)
    assert list(filmed.videos) == [0]
    assert records(filmed) == records(evaluate(lean, make, num_episodes=2))


REFUSED = {
    "exactly one Monitor": lambda: DummyVecEnv([lambda: clipped(cartpole())]),
    "time limit beneath the Monitor": lambda: make_vec_env(
        cartpole, wrapper_class=lambda env: gym.wrappers.TimeLimit(clipped(env), 3)
    ),
    "sub-envs apply RewardClipping": lambda: SerialEnv(
        2, lambda: TransformedEnv(GymEnv("CartPole-v1"), RewardClipping(0, 0.5))
    ),
    "Gymnasium env inside": lambda: GymWrapper(clipped(cartpole())),
    "Put FrameSkipTransform first": lambda: TransformedEnv(
        GymEnv("CartPole-v1"), Compose(RewardClipping(0, 0.5), FrameSkipTransform(2))
    ),
    "Leave `batch_size` out": lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2),
}


@pytest.mark.parametrize(("message", "make"), REFUSED.items(), ids=REFUSED)
def test_an_env_whose_raw_score_cannot_be_read_is_refused(message, make):
    with pytest.raises(EvalError, match=message):
        evaluate(lean, make, num_episodes=2)
