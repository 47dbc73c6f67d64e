"""Real Space Invaders: three lives, and 5 to 30 points an alien, so clipping and life loss both show."""

from functools import partial

import ale_py
import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.ecosystem.oracles import envpool_loop
from tests.fakes import SEED, plain_loop, records

gym.register_envs(ale_py)
GAME, FIRE = "SpaceInvadersNoFrameskip-v4", 1


def fire(observations):
    assert observations.dtype in (torch.uint8, np.uint8)
    return np.full(len(observations), FIRE)


def monitored():
    return AtariWrapper(Monitor(gym.make(GAME)))


@pytest.fixture(scope="module")
def whole_games():
    """What the Monitor records when the game is played as in training, with a reset at each lost life."""
    scores = []
    for index in range(2):
        env, lives_lost = monitored(), 0
        env.reset(seed=SEED + index)
        while True:
            _, _, terminated, _, info = env.step(FIRE)
            if "episode" in info:
                break
            if terminated:
                lives_lost += 1
                env.reset()
        assert lives_lost == 2
        scores.append((info["episode"]["r"], info["episode"]["l"]))
    return scores


SB3_ENVS = {
    "single": monitored,
    "gymnasium async": lambda: gym.vector.AsyncVectorEnv([monitored] * 2),
    "dummy": lambda: VecFrameStack(make_atari_env(GAME, 2), 4),
    "subproc": lambda: VecFrameStack(
        make_atari_env(GAME, 2, vec_env_cls=partial(SubprocVecEnv, start_method="fork")), 4
    ),
}


@pytest.mark.parametrize("make", SB3_ENVS.values(), ids=SB3_ENVS)
def test_sb3s_wrappers_give_the_raw_score_of_whole_games(make, whole_games):
    assert records(evaluate(fire, make, num_episodes=2)) == whole_games


def test_a_capped_game_is_not_carried_on_by_the_next_evaluation():
    with Evaluator(make_atari_env(GAME, 1), num_episodes=1, max_episode_steps=100) as evaluator:
        first, second = (records(evaluator.evaluate(fire)) for _ in range(2))
    assert first == second == records(evaluate(fire, monitored, num_episodes=1, max_episode_steps=100))


def preprocessed(terminal_on_life_loss=True):
    return gym.wrappers.AtariPreprocessing(gym.make(GAME), terminal_on_life_loss=terminal_on_life_loss)


GYMNASIUM_ENVS = {
    "single": preprocessed,
    "clipped": lambda: gym.wrappers.FrameStackObservation(gym.wrappers.ClipReward(preprocessed(), -1, 1), 4),
    "async": lambda: gym.vector.AsyncVectorEnv([preprocessed]),
    "sb3": lambda: DummyVecEnv([preprocessed]),
}


@pytest.mark.parametrize("make", GYMNASIUM_ENVS.values(), ids=GYMNASIUM_ENVS)
def test_gymnasiums_preprocessing_gives_the_raw_score_of_whole_games(make):
    expected = plain_loop(partial(preprocessed, False), lambda _: FIRE, 1)
    assert records(evaluate(fire, make, num_episodes=1)) == expected


def test_ales_vector_env_gives_each_seeds_own_game():
    def make(num_envs):
        return gym.make_vec("ALE/SpaceInvaders-v5", num_envs, reward_clipping=False)

    expected = []
    for index in range(3):
        env, rewards, done = make(1), [], False
        env.reset(seed=SEED + index)
        while not done:
            _, reward, terminated, truncated, _ = env.step(np.array([FIRE]))
            rewards.append(float(reward[0]))
            done = terminated[0] or truncated[0]
        assert max(rewards) > 1
        expected.append((sum(rewards), len(rewards)))
    assert records(evaluate(fire, make, num_episodes=3, num_envs=2)) == expected


def test_envpool_gives_the_unclipped_score():
    def make(num_envs, seed):
        return envpool.make_gymnasium("SpaceInvaders-v5", num_envs=num_envs, seed=seed, reward_clip=True)

    expected = envpool_loop("SpaceInvaders-v5", fire, 3, reward_clip=False)
    assert records(evaluate(fire, make, num_episodes=3, num_envs=2)) == expected


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (lambda: gym.make_vec("ALE/Pong-v5", 2), "num_envs, reward_clipping=False"),
        (lambda: gym.make_vec("ALE/Pong-v5", 2, reward_clipping=False, episodic_life=True), "episodic_life=False"),
        (lambda: gym.make_vec("ALE/Pong-v5", 2, reward_clipping=False, batch_size=1), "Leave `batch_size` out"),
        (lambda: ale_py.AtariVectorEnv("pong", 2, reward_clipping=False), "gymnasium.make_vec"),
        (lambda: envpool.make_gymnasium("Pong-v5", num_envs=2, episodic_life=True), "episodic_life=False"),
    ],
)
def test_a_score_that_the_cpp_core_hides_is_refused_with_the_line_to_write(make, line):
    with pytest.raises(EvalError, match=line):
        evaluate(fire, make, num_episodes=2)
