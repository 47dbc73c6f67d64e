"""An episode ends at its first success, wherever it is played."""

from functools import partial

import gymnasium as gym
import pytest
import torch

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import Corridor, TensorCorridor, records, zeros
from tests.rollout.steps import Walk, by_parity, plain_steps, records_of, ways
from tests.rollout.test_video import steps_shown

LENGTHS = [5, 1, 2, 3, 4, 5, 6, 7, 5, 6]
ENDINGS = ["terminated", *["succeeded"] * 7, "terminated", "terminated"]


def endings(result):
    return [episode.ended for episode in result.episodes]


@pytest.mark.parametrize("way", ways())
def test_an_episode_ends_at_its_first_success(way):
    env, settings = ways()[way]
    result = evaluate(by_parity, env, num_episodes=10, stop_on_success=True, info_keys=["t"], **settings)
    assert (result.lengths.tolist(), endings(result)) == (LENGTHS, ENDINGS)
    assert [episode.info["t"] for episode in result.episodes] == LENGTHS
    assert records(result) == records_of(plain_steps(Walk, by_parity, 10, stop_on_success=True))
    assert result.metrics["success_rate"] == result.metrics["success_once"] == 0.7


def test_without_it_an_episode_plays_on_and_its_last_step_decides():
    metrics = evaluate(by_parity, Walk, num_episodes=10).metrics
    assert (metrics["success_rate"], metrics["success_once"], metrics["avg_length"]) == (0, 0.7, 6.3)


def test_a_success_on_the_last_step_that_the_env_or_the_cap_allows_is_one():
    env = partial(Corridor, (2, 3, 9), lambda step, length: {"is_success": step == length})
    result = evaluate(zeros, env, seed=0, num_episodes=3, max_episode_steps=3, stop_on_success=True)
    assert endings(result) == ["succeeded", "succeeded", "capped"]
    env = partial(Corridor, (9,), lambda step, _: {"is_success": step == 3})
    assert evaluate(zeros, env, max_episode_steps=3, stop_on_success=True).metrics["capped_rate"] == 0


def test_a_batched_env_may_end_a_row_that_has_succeeded_while_others_play_on():
    env = TensorCorridor(4, (2, 3, 6, 7), lambda step, length: {"success": (step == 1) & (length < 4)})
    assert records(evaluate(zeros, env, num_episodes=4, stop_on_success=True)) == [(1, 1), (1, 1), (6, 6), (7, 7)]


class Strict(Walk):
    def step(self, action):
        assert not self.t or self.t != self.goal, "stepped after its success"
        return super().step(action)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_rest_of_a_chunk_is_not_played(workers):
    def chunks(observations):
        return torch.ones(len(observations), 4, dtype=torch.int64)

    settings = {"num_episodes": 10, "num_envs": 3, "num_workers": workers, "policy_in_workers": False}
    result = evaluate(chunks, Strict, n_action_steps=4, stop_on_success=True, **settings)
    assert records(result) == records_of(plain_steps(Walk, lambda each: chunks(each)[:, 0], 10, stop_on_success=True))


def test_tasks_that_share_a_batch_stop_each_at_its_own_success():
    tasks = {"walk": Walk, "late": partial(Corridor, (9,), lambda step, _: {"success": step > 6}), "long": Walk}
    with Evaluator(tasks=tasks, num_episodes=4, stop_on_success=True) as evaluator:
        for _ in range(2):
            assert evaluator.evaluate(zeros).lengths.tolist() == [*LENGTHS[:4], 7, 7, 7, 7, *LENGTHS[:4]]


def test_a_film_ends_at_the_success():
    result = evaluate(by_parity, Walk, seed=2, num_episodes=1, num_videos=1, stop_on_success=True)
    assert steps_shown(result.videos[0]) == [0, 2, 5]


def test_a_function_is_refused_at_once_and_a_wrapper_does_its_job():
    with pytest.raises(EvalError, match=r"`success` is a function.*wrapper set info\['success'\]"):
        Evaluator(Corridor, stop_on_success=True, success=lambda episode: episode["reward"].sum() > 1)

    class Reports(gym.Wrapper):
        def step(self, action):
            observation, *rest, _ = self.env.step(action)
            return observation, *rest, {"success": observation[0] > 1}

    assert evaluate(zeros, lambda: Reports(Corridor()), stop_on_success=True).metrics["avg_length"] == 2


def test_an_env_that_reports_no_success_gets_a_note_whose_fix_works():
    env = partial(Corridor, (5,), lambda step, _: {"task": {"solved": step == 2}})
    with pytest.warns(UserWarning, match="`stop_on_success` has ended no episode.*name that in `success`"):
        assert evaluate(zeros, env, stop_on_success=True).metrics["avg_length"] == 5
    assert evaluate(zeros, env, stop_on_success=True, success="task.solved").metrics["avg_length"] == 2
