"""What training gives the policy's first layer is held to what we give it, with or without a training env."""

import logging
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError
from tests.checks.test_same_action import Loop, Scatter, train
from tests.training import Climber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


def waves(obs):
    return (7 * obs @ torch.arange(16.0).reshape(4, 4).cos()).sin()


def plain(loop, obs):
    return loop.net(obs)


@pytest.mark.parametrize("rows", [None, 4, 16])
def test_features_that_do_not_follow_the_observations_in_a_line_are_missed(rows):
    def explore(loop, obs):
        return loop.net(waves(obs)).numpy()

    train(Loop(explore, lambda loop, obs: loop.net(waves(obs)), rows=rows))
    with pytest.raises(EvalError, match="acts_as_training"):
        train(Loop(explore, plain, rows=rows))


@cache
def score_without_noise(rows):
    return train(Loop(lambda loop, obs: loop.net(obs).numpy(), plain, rows=rows))


NOISES = {
    "normal": lambda obs: obs + 0.1 * torch.randn_like(obs),
    "uniform": lambda obs: obs + 0.1 * torch.rand(obs.shape),
    "dropout": lambda obs: nn.functional.dropout(obs, 0.5),
}


@pytest.mark.parametrize("rows", [None, 16])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_that_training_alone_adds_to_the_observation_is_exploration(noise, rows):
    noisy = Loop(lambda loop, obs: loop.net(NOISES[noise](obs)).numpy(), plain, rows=rows)
    assert train(noisy, batches=45) == score_without_noise(rows)


def test_noise_in_the_observation_does_not_hide_a_forgotten_scale():
    with pytest.raises(EvalError, match="acts_as_training"):
        train(Loop(lambda loop, obs: loop.net(NOISES["normal"](obs) / 5).numpy(), plain))


def test_a_minibatch_with_as_many_rows_as_the_env_is_not_taken_for_acting():
    def explore(loop, obs):
        with torch.enable_grad():
            loop.net(torch.tensor(loop.generator.normal(size=(16, 4))).float()).sum().backward()
        torch.optim.SGD(loop.net.parameters(), lr=0).step()
        return loop.generator.uniform(-5, 5, (16, 2))

    train(Loop(explore, plain, rows=16))


class Clones(Climber):
    """It steps no env. `prepare(self, observations)` is what it does to a batch."""

    def __init__(self, prepare):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.critic, self.prepare = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), nn.Linear(4, 1), prepare
        self.table = {"first": torch.tensor([1.0, 2, 3, 4]), "second": np.array([2, 2, 3, 3], "f")}

    def whiten(self, obs):
        return (obs - self.table["first"]) / torch.as_tensor(self.table["second"])

    def act(self, obs):
        return self.net(self.whiten(obs))

    def training_step(self, batch, batch_idx):
        observations = torch.randn(8, 4)
        self.critic(self.whiten(observations))
        self.net(self.prepare(self, observations))
        return super().training_step(batch, batch_idx)


def score(module, env=Scatter, **settings):
    fit(module, scorer := callback(env, max_episode_steps=3, clip_actions=False, **settings), max_steps=20)
    return scorer.result.metrics["avg_reward"]


@pytest.mark.parametrize("every_n_steps", [2, 1000])
def test_statistics_that_each_batch_gets_are_missed_under_any_name(every_n_steps):
    with pytest.raises(EvalError, match=r"training applies to each batch.*name it in `normalizer`"):
        score(Clones(Clones.whiten), policy="net", every_n_steps=every_n_steps)


def test_statistics_that_each_batch_gets_may_be_applied_by_the_policy_a_normalizer_or_a_wrapper():
    module, env = Clones(Clones.whiten), Scatter()
    returns = []
    for episode in range(2):
        observations = [env.reset(seed=1_000_000 + episode)[0], env.step(0)[0], env.step(0)[0]]
        returns.append(module.act(torch.tensor(np.array(observations)))[:, 0].sum().item())

    def wrapped():
        return gym.wrappers.TransformObservation(Scatter(), lambda obs: module.whiten(torch.tensor(obs)).numpy(), None)

    for settings in ({"policy": "act"}, {"policy": "net", "normalizer": "whiten"}, {"policy": "net", "env": wrapped}):
        assert score(Clones(Clones.whiten), **settings) == pytest.approx(np.mean(returns))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda module, obs: obs,
        lambda module, obs: obs + 0.1 * torch.randn(4),
        lambda module, obs: obs * torch.ones(4) - torch.zeros(4),
        lambda module, obs: torch.ones(8, 4) - torch.ones(8, 4).mean(0),
    ],
)
def test_noise_and_a_critics_statistics_are_not_missed(prepare):
    assert np.isfinite(score(Clones(prepare), policy="net"))


def said(caplog):
    return [each.getMessage() for each in caplog.records if "Compared with training" in each.getMessage()]


@pytest.mark.parametrize(
    ("explore", "settings", "line"),
    [
        (lambda loop, obs: loop.net(obs).numpy(), {}, "observations, actions, env."),
        (
            lambda loop, obs: loop.net(obs).numpy() + loop.generator.normal(size=2),
            {},
            "observations, env. Not compared: actions, since we cannot take training's noise out.",
        ),
        (
            lambda loop, obs: loop.net(obs).numpy(),
            {"skip_checks": ["loop_actions"]},
            "observations, env. Not compared: actions, since `skip_checks` says so.",
        ),
    ],
)
def test_one_line_says_what_was_compared(caplog, explore, settings, line):
    with caplog.at_level(logging.INFO):
        train(Loop(explore, plain), batches=50, clip_actions=False, **settings)
    assert said(caplog) == [f"Compared with training: {line}"]


def test_the_line_says_so_when_no_env_was_heard(caplog):
    with caplog.at_level(logging.INFO):
        score(Clones(Clones.whiten), policy="act")
    assert said(caplog) == [
        "Compared with training: nothing. "
        "Not compared: observations, actions, env, since we did not see training step an env."
    ]
