"""The real mjlab, on CPU. The first run spends a minute or two compiling its kernels."""

from functools import cache

import mjlab.tasks  # noqa: F401 (It registers the tasks.)
import numpy as np
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers.curriculum_manager import CurriculumTermCfg
from mjlab.managers.termination_manager import TerminationTermCfg
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import SEED, records

ROWS, EPISODES, STEPS = 3, 6, 12
TASK = "Mjlab-Cartpole-Balance"


def first_row_ends_early(env):
    return (env.episode_length_buf >= 5) & (torch.arange(env.num_envs) == 0)


def make(**changes):
    cfg = load_env_cfg(TASK)
    cfg.scene.num_envs, cfg.episode_length_s = ROWS, (STEPS - 0.5) * 0.05
    cfg.terminations["early"] = TerminationTermCfg(func=first_row_ends_early)
    vars(cfg).update(changes)
    return ManagerBasedRlEnv(cfg, "cpu")


def push(observations):
    return observations[:, :1] + 0.3


@cache
def plain_loop():
    """Each round on a new env."""
    scores = []
    for first in range(0, EPISODES, ROWS):
        env, rewards, lengths = make(), [], {}
        observations, _ = env.reset(seed=SEED + first)
        while len(lengths) < ROWS:
            observations, reward, terminated, truncated, _ = env.step(push(observations["actor"]))
            rewards.append(reward.tolist())
            lengths = dict.fromkeys((terminated | truncated).nonzero()[:, 0].tolist(), len(rewards)) | lengths
        scores += [(sum(each[row] for each in rewards[: lengths[row]]), lengths[row]) for row in range(ROWS)]
    return scores


ENVS = {
    "raw": make,
    "no auto reset": lambda: make(auto_reset=False),
    "rsl_rl": lambda: RslRlVecEnvWrapper(make()),
    "finite horizon": lambda: RslRlVecEnvWrapper(make(is_finite_horizon=True, auto_reset=False)),
}


@pytest.mark.parametrize("name", ENVS)
def test_scores_and_endings_are_the_plain_loops(name):
    with Evaluator(ENVS[name], num_episodes=EPISODES) as evaluator:
        for result in (evaluator.evaluate(push), evaluator.evaluate(push)):
            np.testing.assert_allclose(records(result), plain_loop(), rtol=1e-6)
            assert [episode.ended for episode in result.episodes] == ["terminated", "truncated", "truncated"] * 2


def test_a_curriculum_is_held_at_its_first_stage():
    def fading_reward(env, env_ids):
        for name in env.reward_manager.active_terms:
            env.reward_manager.get_term_cfg(name).weight = 2 / (1 + env.common_step_counter)

    env = make(curriculum={"fading": CurriculumTermCfg(func=fading_reward)})
    with Evaluator(env, num_episodes=EPISODES) as evaluator, pytest.warns(UserWarning, match="is held where it starts"):
        results = [evaluator.evaluate(push) for _ in range(2)]
    for result in results:
        assert result.returns.tolist() == pytest.approx([2 * score for score, _ in plain_loop()])


def test_a_play_config_needs_a_cap():
    env = ManagerBasedRlEnv(load_env_cfg(TASK, play=True), "cpu")
    with pytest.raises(EvalError, match="`max_episode_steps`"):
        evaluate(push, env, num_episodes=1)
    assert evaluate(push, env, num_episodes=1, max_episode_steps=4).lengths.tolist() == [4]
