"""Training's env is held to a new one of ours. A difference counts only if it changes a replay."""

import logging

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError
from tests.checks.test_same_observation import said
from tests.training import Climber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


class Steps(Climber):
    def __init__(self, env):
        super().__init__()
        self.env, self.net = env, nn.Sequential(nn.Linear(3, 1), nn.Tanh())
        self.obs = env.reset(seed=0)[0]

    def training_step(self, batch, batch_idx):
        self.obs = self.env.step(self.net(torch.tensor(self.obs)).detach().numpy())[0]
        return super().training_step(batch, batch_idx)


def pendulum(**attributes):
    env = gym.make("Pendulum-v1")
    vars(env.unwrapped).update(attributes)
    return env


@pytest.fixture
def summary(caplog):
    def train(training, ours):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            fit(Steps(training), callback(ours, policy="net", max_episode_steps=3), max_steps=20)
        return said(caplog)[0].removeprefix("Compared with training: observations, actions")

    return train


@pytest.mark.parametrize("form", [lambda make: make(), lambda make: gym.vector.SyncVectorEnv([make] * 2)])
def test_an_attribute_that_the_id_lacks_is_refused_by_name_and_the_advice_works(summary, form):
    with pytest.raises(EvalError, match=r"`PendulumEnv.m` is 0.2 in training and 1.0 here.*training_task"):
        summary(form(lambda: pendulum(m=0.2)), "Pendulum-v1")
    assert summary(form(lambda: pendulum(m=0.2)), lambda: pendulum(m=0.2)) == ", env."


def test_an_attribute_that_changes_no_replay_is_no_difference(summary):
    assert summary(pendulum(screen_dim=64, note="mine"), "Pendulum-v1") == ", env."


def test_what_a_factory_does_otherwise_is_taken_as_meant(summary):
    line = summary(pendulum(m=0.2), pendulum)
    assert line == ", env. Assumed to be on purpose: `PendulumEnv.m` is 0.2 in training and 1.0 here."


def test_a_wrappers_own_argument_and_a_time_limit_are_told(summary):
    class Repeats(gym.Wrapper):
        def __init__(self, env, skip):
            super().__init__(env)
            self.skip = skip

        def step(self, action):
            return [self.env.step(action) for _ in range(self.skip)][-1]

    line = summary(Repeats(pendulum(), 8), lambda: Repeats(pendulum(), 1))
    assert line == ", env. Assumed to be on purpose: `Repeats.skip` is 8 in training and 1 here."
    line = summary(gym.make("Pendulum-v1", max_episode_steps=5), "Pendulum-v1")
    assert line == ", env. Assumed to be on purpose: the time limit is 5 in training and 200 here."


CONFIG = {"gain": 1.0}


class Configured(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, seed=0, is_unseeded=False):
        self.config, self.own_seed, self.resets = CONFIG, seed, 0
        self.luck = np.random.default_rng().random() if is_unseeded else 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        return self.np_random.normal(size=3).astype("f"), {}

    def step(self, action):
        reward = self.config["gain"] + self.own_seed + self.luck
        return self.np_random.normal(size=3).astype("f"), reward, False, False, {}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for name, kwargs in {"Configured-v0": {}, "Lucky-v0": {"is_unseeded": True}}.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Configured, kwargs=kwargs))


def test_an_entry_of_a_config_is_named_and_the_users_own_is_not_written(summary):
    training = gym.make("Configured-v0")
    training.unwrapped.config = {"gain": 3.0}
    with pytest.raises(EvalError, match=r"`Configured.config\['gain'\]` is 3.0 in training and 1.0 here"):
        summary(training, "Configured-v0")
    assert CONFIG == {"gain": 1.0}


@pytest.mark.filterwarnings("ignore:The env ignores", "ignore:.*same observations")
def test_a_constructors_seed_and_its_chance_are_not_refused(summary):
    assert "Assumed to be on purpose: `Configured.own_seed` is 3" in summary(
        gym.make("Configured-v0", seed=3), "Configured-v0"
    )
    assert summary(gym.make("Lucky-v0"), "Lucky-v0") == ", env."


def test_the_summary_says_when_the_env_could_not_be_tried(summary):
    assert summary(pendulum(), pendulum()).startswith(". Not compared: env, since we cannot try its attributes")


@pytest.mark.parametrize("name", ["env", "val_env"])
def test_the_name_of_an_env_that_is_never_stepped_decides_nothing(name):
    def scaled():
        return gym.wrappers.TransformObservation(pendulum(), lambda obs: obs * 10, None)

    def train(env):
        module = Climber()
        module.net = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
        setattr(module, name, scaled())
        return fit(module, callback(env, policy="net", max_episode_steps=3), max_steps=25).logger.column("eval/failed")

    with pytest.raises(EvalError, match=r"TransformObservation.*training_task"):
        train("Pendulum-v1")
    assert train(scaled) == [0, 0]


class Curriculum(Configured):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def step(self, action):
        self.steps += 1
        self.advance()
        return super().step(action)

    def advance(self):
        if self.steps == 500:
            self.own_seed += 1


class InTurn(Configured):
    def __init__(self):
        super().__init__()
        self.config = dict(CONFIG)

    def reset(self, *, seed=None, options=None):
        self.config["gain"] += self.resets == 8
        return super().reset(seed=seed)


@pytest.mark.parametrize("cls", [Curriculum, InTurn])
def test_what_the_env_itself_writes_later_is_no_slip(summary, monkeypatch, cls):
    monkeypatch.setitem(gym.registry, "Later-v0", gym.envs.registration.EnvSpec("Later-v0", cls))
    training = gym.make("Later-v0")
    for _ in range(10):
        training.reset()
        for _ in range(60):
            training.step(np.zeros(1, "f"))
    assert summary(training, "Later-v0") == ", env."
