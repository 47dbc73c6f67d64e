"""ManiSkill 3 on its CPU simulator, held to its own episode metrics."""

import os
from functools import cache

import gymnasium as gym
import pytest
import torch

from rl_eval_callback import Evaluator, evaluate
from tests.clocks import WITNESSING, Clock, use_clock
from tests.fakes import SEED, records

if not os.environ.get("VK_ICD_FILENAMES"):
    pytest.skip("ManiSkill needs a Vulkan driver; run.sh installs one if micromamba is there", allow_module_level=True)

from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

EPISODES = 3
ACTIONS = {"StackCube-v1": 8, "RotateSingleObjectInHandLevel0-v1": 16}
WRAPPERS = {"raw": lambda env: env, "vector": ManiSkillVectorEnv, "cpu": CPUGymWrapper}


def make(task, **choices):
    return gym.make(task, num_envs=1, sim_backend="physx_cpu", render_backend="none", max_episode_steps=40, **choices)


def follow_joints(task):
    """Exact in any batch, which matters since contacts are chaotic."""
    return lambda observations: observations[:, : ACTIONS[task]].clamp(-1, 1)


@cache
def own_metrics(task, ignore_terminations=False):
    """ManiSkill's record of each episode, each on a new env."""
    episodes = []
    for index in range(EPISODES):
        env = ManiSkillVectorEnv(make(task), ignore_terminations=ignore_terminations, record_metrics=True)
        observations, info = env.reset(seed=SEED + index)
        while "final_info" not in info:
            observations, _, _, _, info = env.step(follow_joints(task)(observations))
        episodes.append({key: value.item() for key, value in info["final_info"]["episode"].items()})
        env.close()
    return episodes


def assert_agrees(result, metrics):
    assert result.lengths.tolist() == [episode["episode_len"] for episode in metrics]
    assert result.returns.tolist() == pytest.approx([episode["return"] for episode in metrics], rel=1e-5)
    assert [episode.success_once for episode in result.episodes] == [episode["success_once"] for episode in metrics]


@pytest.mark.parametrize("task", ACTIONS)
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_scores_are_maniskills_own_at_every_evaluation(task, wrap):
    with Evaluator(lambda: wrap(make(task)), num_episodes=EPISODES, num_envs=1) as evaluator:
        first, second = (evaluator.evaluate(follow_joints(task)) for _ in range(2))
    assert_agrees(first, own_metrics(task))
    assert records(second) == records(first)


def test_ignored_terminations_play_to_the_time_limit():
    task = "RotateSingleObjectInHandLevel0-v1"
    env = ManiSkillVectorEnv(make(task), ignore_terminations=True, record_metrics=True)
    result = evaluate(follow_joints(task), env, num_episodes=EPISODES, info_keys=["episode.return"])
    assert min(episode["episode_len"] for episode in own_metrics(task)) < 40
    assert_agrees(result, own_metrics(task, ignore_terminations=True))
    assert result.metrics["metrics/episode.return"] == pytest.approx(result.metrics["avg_reward"], rel=1e-5)
    assert env.auto_reset


def test_a_success_that_is_lost_counts_once_but_not_at_the_end():
    def make_with_brief_success():
        env = make("StackCube-v1")
        task, judge = env.unwrapped, env.unwrapped.evaluate
        task.evaluate = lambda: judge() | {"success": task.elapsed_steps == 5}
        return ManiSkillVectorEnv(env, ignore_terminations=True, record_metrics=True)

    keys = ["episode.success_once", "episode.success_at_end"]
    metrics = evaluate(lambda _: torch.zeros(1, 8), make_with_brief_success, num_episodes=1, info_keys=keys).metrics
    assert metrics["success_once"] == metrics["metrics/episode.success_once"] == 1
    assert metrics["success_rate"] == metrics["metrics/episode.success_at_end"] == 0


@pytest.mark.parametrize(("choice", "reconfigures"), [({}, True), ({"reconfiguration_freq": 0}, False)])
def test_a_choice_not_to_reconfigure_stands(choice, reconfigures, monkeypatch):
    use_clock(monkeypatch, Clock(tick=1), *WITNESSING)  # A scene is slow to build.
    built = []

    def factory():
        built.append(make("StackCube-v1", **choice))
        return built[-1]

    with Evaluator(factory, num_episodes=2, num_envs=1) as evaluator:
        first = evaluator.evaluate(follow_joints("StackCube-v1"))
        scene, count = built[-1].unwrapped.scene, len(built)
        evaluator.evaluate(follow_joints("StackCube-v1"))
        assert len(built) == count
        assert (built[-1].unwrapped.scene is not scene) == reconfigures
    assert_agrees(first, own_metrics("StackCube-v1")[:2])
