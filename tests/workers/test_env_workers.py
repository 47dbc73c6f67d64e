"""`policy_in_workers=False`: one policy in this process, and workers that only step envs."""

import os
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, Evaluator, evaluate
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.workers import runners
from rl_eval_callback.workers.supervisor import Supervisor
from tests.fakes import Spy, mlp, zeros
from tests.plain_envs import Hallway, normalized, split, whole
from tests.training import Climber, callback, diagonal, fit

pytestmark = [pytest.mark.usefixtures("clean_exit"), pytest.mark.workers_without_torch]
REMOTE = {"num_workers": 2, "policy_in_workers": False}


def scores(result):
    return result.episodes, {name: value for name, value in result.metrics.items() if name != "duration_s"}


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(3, 1)

    def forward(self, obs, state=None):
        return (state := self.cell(obs, state)), state


def planner():
    net = mlp(6, 5)
    return lambda history: net(history.flatten(1))[..., None]


def sampler():
    net = mlp(4, 2)
    return lambda obs: torch.distributions.Categorical(logits=net(obs))


CASES = {
    "plain": (partial(mlp, 4, 2), "CartPole-v1", {"num_envs": 5}),
    "recurrent": (Recurrent, "Pendulum-v1", {"num_envs": 4, "max_episode_steps": 30}),
    "sampling": (sampler, "CartPole-v1", {"num_envs": 4, "deterministic": False}),
    "chunks": (planner, "Pendulum-v1", {"n_obs_steps": 2, "n_action_steps": 3, "num_envs": 4}),
    "unbatched": (partial(mlp, 4, 2), "CartPole-v1", {"batched": False, "num_envs": 3}),
    "split": (lambda: zeros, split, {"info_keys": {"t": "sum"}}),
    "whole": (lambda: zeros, whole, {"info_keys": {"t": "sum"}, "max_episode_steps": 4}),
    "masks": (lambda: lambda obs, action_mask: action_mask.int().argmax(1), Hallway, {"num_envs": 4}),
    "suite": (
        lambda: zeros,
        Hallway,
        {"tasks": {"a": {}, "b": {"env_kwargs": {"pay": 3}}}, "episode_metrics": {"t": lambda each: each["t"].sum()}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_scores_are_those_of_one_process(case):
    make_policy, env, settings = CASES[case]
    policy = make_policy()
    expected = scores(evaluate(policy, env, num_episodes=11, **settings))
    with Evaluator(env, num_episodes=11, **settings, **REMOTE) as evaluator:
        assert [scores(evaluator.evaluate(policy)) for _ in range(2)] == [expected] * 2


def test_the_envs_own_normalizer_borrows_trainings_statistics():
    policy, training = lambda obs: (obs[:, 2] > 0).long(), normalized()
    training.obs_rms.mean, training.obs_rms.count = np.float32([0.1, -0.2, 0.05, 0.3]), 9.0
    play = partial(evaluate, policy, normalized, normalizer=training)
    assert play(**REMOTE).episodes == play().episodes != evaluate(policy, "CartPole-v1").episodes


def test_nothing_of_the_policy_is_sent_and_the_workers_never_import_torch():
    socket, infos = threading.Condition(), []

    def policy(obs):
        with socket, open(os.devnull):
            return zeros(obs)

    evaluate(policy, Hallway, on_step=infos.append, num_episodes=4, **REMOTE)
    assert len({info["pid"] for info in infos} - {os.getpid()}) == 2
    assert not any(info["has_torch"] for info in infos)
    assert "torch" in sys.modules


def test_a_chunk_is_one_message_and_no_finished_env_is_stepped(monkeypatch):
    asked, ask = [], Supervisor.ask
    monkeypatch.setattr(Supervisor, "ask", lambda self, *given: asked.append(given[3]) or ask(self, *given))
    chunks = partial(evaluate, lambda obs: torch.zeros(len(obs), 4, dtype=torch.int64), Hallway, n_action_steps=4)
    assert chunks(num_episodes=1, seed=4, **REMOTE).lengths.tolist() == [6]
    assert asked.count("step") == 2


def test_the_policy_is_called_while_the_other_rows_are_stepped():
    spy = Spy()  # By the tests' clocks, an evaluation is spent waiting for the envs.
    with Evaluator(Hallway, num_episodes=8, seed=0, **REMOTE) as evaluator:
        first = evaluator.evaluate(zeros)
        second = evaluator.evaluate(lambda obs: spy(obs[:, 0].tolist()) or zeros(obs))
    assert second.episodes == first.episodes
    assert [1, 0, 1, 0, 1, 0, 1, 0] in spy.seen  # The even rows are a step ahead.


def test_a_dead_workers_episodes_are_played_once_more():
    assert evaluate(zeros, partial(Hallway, dies=1), num_episodes=3, seed=0, **REMOTE).lengths.tolist() == [2, 3, 4]
    assert Path("died-0").exists()
    with pytest.raises(EvalError, match="died twice"):
        evaluate(zeros, partial(Hallway, dies=99), **REMOTE)


def test_a_stuck_env_is_stopped_and_an_error_names_its_episode():
    with pytest.raises(EvalError, match="no step for 1 s"):
        evaluate(zeros, partial(Hallway, pause=10**6), worker_timeout=1, **REMOTE)
    with Evaluator(partial(Hallway, pay="x"), num_episodes=1, seed=3, **REMOTE) as evaluator:
        for _ in range(2):
            with pytest.raises(EvalError, match=r"episode 0 \(seed 3\), step 1"):
                evaluator.evaluate(zeros)


def test_films_come_from_the_workers():
    play = partial(evaluate, zeros, Hallway, num_episodes=4, num_videos=2)
    assert play(**REMOTE).videos == play().videos != {}


def test_a_policy_on_an_accelerator_stays_here_by_default(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert not Agent.of(mlp(2, 2)).is_on_accelerator
    policy, infos = mlp(2, 2), []
    policy.stands_in_for_a_gpu = torch.zeros(1, device="meta")
    evaluate(policy, Hallway, num_workers=1, num_episodes=1, on_step=infos.append)
    assert infos[0]["pid"] != os.getpid()
    assert runners.depends_on_policy(Evaluator(Hallway, num_workers=1).settings)


def test_env_workers_serve_a_trainer_but_are_refused_in_the_background():
    assert fit(Climber(), callback(every_n_steps=2, **REMOTE), max_steps=3).logger.scores() == diagonal(0, 2, 3)
    with pytest.raises(EvalError, match="needs `policy_in_workers=True`"):
        fit(Climber(), callback(background=True, **REMOTE), max_steps=3)
