"""A wrapper of the evaluation env may call the very thing that `normalizer` names."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, evaluate
from tests.fakes import SEED

MEAN, STEPS = np.array([0.5, 0.1, -2], "f"), 10


def normalize(obs, mean=MEAN):
    return (np.asarray(obs) - mean) / 3


def closure(mean=MEAN):
    return lambda obs: normalize(obs, mean)


class Scaler:
    def __init__(self, mean=MEAN):
        self.mean, self.calls = mean, 0

    def __call__(self, obs):
        return normalize(obs, self.mean)

    def counting(self, obs):
        self.calls += 1
        return self(obs)


class Centres(gym.ObservationWrapper):
    def observation(self, observation):
        return normalize(observation)


class PaysABonus(gym.Wrapper):
    """It reaches the normalizer, and leaves the observations alone."""

    def step(self, action):
        observation, *rest, info = super().step(action)
        return observation, *rest, info | {"novelty": normalize(observation).sum()}


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=STEPS)


def transformed(function):
    return gym.wrappers.TransformObservation(pendulum(), function, None)


def actor(obs):
    return torch.as_tensor(obs).sum(-1, keepdim=True).tanh()


def score(env, **settings):
    return evaluate(actor, env, num_episodes=1, **settings).metrics["avg_reward"]


def plain_loop(function):
    env, total = pendulum(), 0.0
    observation, _ = env.reset(seed=SEED)
    for _ in range(STEPS):
        observation, reward, *_ = env.step(actor(function(observation)).numpy())
        total += reward
    return pytest.approx(total, rel=1e-5)


SCALER = Scaler()
TWICE = {
    "a function": (normalize, lambda: transformed(normalize)),
    "through a lambda": (normalize, lambda: transformed(lambda obs: normalize(obs))),
    "as a global": (normalize, lambda: Centres(pendulum())),
    "in a sub-env": (normalize, lambda: gym.vector.SyncVectorEnv([lambda: transformed(normalize)])),
    "a closure": (closure(), lambda: transformed(closure())),
    "a partial": (partial(normalize, mean=MEAN), lambda: transformed(partial(normalize, mean=MEAN))),
    "an object": (SCALER, lambda: transformed(SCALER)),
    "a copy of an object": (SCALER, lambda: transformed(copy.deepcopy(SCALER))),
}


@pytest.mark.parametrize(("normalizer", "make_env"), TWICE.values(), ids=TWICE)
def test_both_are_refused_and_either_alone_gets_the_plain_loops_score(normalizer, make_env):
    with pytest.raises(EvalError, match=r"would both normalize.*Leave one of them out"):
        score(make_env, normalizer=normalizer)
    assert score(make_env) == plain_loop(normalize)
    assert score(pendulum, normalizer=normalizer) == plain_loop(normalize)


@pytest.mark.parametrize("make", [Scaler, closure, lambda mean: partial(normalize, mean=mean)])
def test_the_same_code_with_other_statistics_is_another_step(make):
    first, second = make(MEAN), make(-MEAN)
    assert score(lambda: transformed(first), normalizer=second) == plain_loop(lambda obs: second(first(obs)))


def test_a_wrapper_may_use_the_normalizer_for_something_else():
    assert score(lambda: PaysABonus(pendulum()), normalizer=normalize) == plain_loop(normalize)


def test_finding_out_does_not_run_the_users_normalizer():
    scaler = Scaler()
    env = transformed(scaler.counting)
    with pytest.raises(EvalError, match="would both normalize"):
        score(env, normalizer=scaler.counting)
    assert scaler.calls == 0
