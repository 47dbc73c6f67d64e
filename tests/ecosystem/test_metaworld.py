"""Meta-World's MT10, held to its own evaluation, which ends an episode at the first success."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from metaworld.env_dict import MT10_V3
from metaworld.evaluation import evaluation
from metaworld.policies import ENV_POLICY_MAP

from rl_eval_callback import Actor, Evaluator, evaluate
from tests.clocks import WITNESSING, Clock, use_clock
from tests.fakes import Spy

pytestmark = pytest.mark.filterwarnings("ignore:Constant", "ignore:.*WARN")
EPISODES = 3
MT10 = {"seed": 0, "max_episode_steps": 60}  # So short that the experts solve only some episodes.


class Experts(Actor):
    def act(self, step):
        return self.for_tasks(step.task, step.observation.numpy())

    def for_tasks(self, tasks, observations):
        rows = zip(tasks, observations.astype(np.float32), strict=True)
        return np.array([ENV_POLICY_MAP[task]().get_action(row) for task, row in rows]).clip(-1, 1)


class ExpertsByRow:
    """The agent that Meta-World's evaluation asks for."""

    def eval_action(self, observations):
        return Experts().for_tasks(MT10_V3, observations)

    def reset(self, env_mask):
        pass


@cache
def own_evaluation():
    """Also gives the factory of each task's env."""
    envs = gym.make_vec("Meta-World/MT10", **MT10)
    return evaluation(ExpertsByRow(), envs, EPISODES), dict(zip(MT10_V3, envs.env_fns, strict=True))


def test_mt10_by_task_has_the_returns_and_successes_of_its_own_evaluation():
    (success, mean_return, successes, returns), tasks = own_evaluation()
    keywords = {"terminate_on_success": True}
    result = evaluate(Experts(), tasks=tasks, env_kwargs=keywords, num_episodes=EPISODES, num_envs=1)
    np.testing.assert_allclose(result.returns.reshape(10, EPISODES), [returns[task] for task in tasks])
    assert {task: result.metrics[f"{task}/success_rate"] for task in tasks} == pytest.approx(successes)
    assert (result.metrics["success_rate"], result.metrics["avg_reward"]) == pytest.approx((success, mean_return))
    assert len(set(successes.values())) > 2


def test_mt10_as_one_vector_env_plays_the_episodes_of_its_own_evaluation():
    (success, _, _, returns), tasks = own_evaluation()

    def policy(observations):
        return ExpertsByRow().eval_action(observations.numpy())

    keywords, settings = {**MT10, "terminate_on_success": True}, {"num_episodes": 10 * EPISODES}
    result = evaluate(policy, "Meta-World/MT10", env_kwargs=keywords, **settings)
    np.testing.assert_allclose(result.returns.reshape(EPISODES, 10).T, [returns[task] for task in tasks])
    assert result.metrics["success_rate"] == pytest.approx(success)


def test_a_task_by_its_id_plays_on_and_its_own_success_is_success_once():
    keywords = {"env_name": "reach-v3", "seed": 0, "max_episode_steps": 60}
    result = evaluate(
        Experts(), "Meta-World/MT1", tasks={"reach-v3": {"env_kwargs": keywords}}, num_episodes=EPISODES, num_envs=1
    )
    env, expected = gym.make("Meta-World/MT1", **keywords), []
    for _ in range(EPISODES):
        observation, total, successes = env.reset()[0], 0.0, []
        for _ in range(60):
            observation, reward, _, _, info = env.step(Experts().for_tasks(["reach-v3"], observation[None])[0])
            total, successes = total + reward, [*successes, info["success"]]
        expected.append((pytest.approx(total), successes[-1], any(successes)))
    assert [(each.reward, each.success, each.success_once) for each in result.episodes] == expected


def test_a_second_evaluation_builds_no_env_and_repeats_the_first(monkeypatch):
    built = Spy()
    built.clock = use_clock(monkeypatch, Clock(), *WITNESSING)

    def make():
        built(1)
        built.clock.now += 0.5  # As long as it really takes.
        return gym.make("Meta-World/MT1", env_name="push-v3", seed=0, max_episode_steps=5)

    with Evaluator(make, num_episodes=4, num_envs=2) as evaluator:
        first, count = evaluator.evaluate(lambda obs: obs[:, :4].tanh()), len(built.seen)
        assert evaluator.evaluate(lambda obs: obs[:, :4].tanh()).episodes == first.episodes
    assert (len(built.seen), len(set(first.returns))) == (count, 4)
