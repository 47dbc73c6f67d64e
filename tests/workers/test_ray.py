"""Workers on a Ray that is already running. Its start takes seconds, so these tests share one."""

from functools import partial

import pytest

from rl_eval_callback import evaluate
from rl_eval_callback.workers.ray_actors import connected
from tests.clocks import StepClock, use_clock
from tests.fakes import mlp, zeros
from tests.plain_envs import Timed
from tests.processes import children, wait_until
from tests.workers.test_env_workers import REMOTE
from tests.workers.test_own_globals import score_with_a_signal_handler
from tests.workers.test_workers import (
    assert_a_killed_workers_episodes_are_replayed_once,
    assert_the_bits_are_those_of_one_process,
)

pytestmark = pytest.mark.ray


@pytest.fixture(autouse=True, scope="module")
def running_ray():
    before = children()
    with connected():
        yield
    wait_until(lambda: children() <= before)


def test_the_bits_on_ray_are_those_of_one_process():
    assert_the_bits_are_those_of_one_process(num_workers=2, backend="ray")


def test_env_workers_on_ray_give_the_scores_of_one_process():
    policy = mlp(4, 2)
    assert evaluate(policy, "CartPole-v1", backend="ray", **REMOTE).episodes == evaluate(policy, "CartPole-v1").episodes


def test_a_killed_actors_episodes_are_replayed_once():
    assert_a_killed_workers_episodes_are_replayed_once("ray")


def test_an_actor_on_ray_that_plays_one_long_chunk_is_not_stopped(monkeypatch):
    use_clock(monkeypatch, StepClock(), "workers.channel")
    env = partial(Timed, 6, pause=0.7)
    settings = {"num_workers": 1, "policy_in_workers": False, "backend": "ray", "worker_timeout": 3}
    result = evaluate(lambda obs: zeros(obs).expand(1, 6), env, n_action_steps=6, num_episodes=1, seed=4, **settings)
    assert result.lengths.tolist() == [6]


def test_an_env_in_an_actor_may_set_a_signal_handler_as_it_is_built():
    assert score_with_a_signal_handler("ray") == [2]
