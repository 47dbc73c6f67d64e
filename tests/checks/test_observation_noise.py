"""Noise from NumPy or Python in the observation is exploration. A slip behind it, or behind any draw, is refused."""

import logging
import random

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError
from rl_eval_callback.checks.added_noise import AddedNoise
from tests.checks.test_same_action import Loop, train
from tests.checks.test_same_observation import plain, said, score_without_noise
from tests.training import fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")

NOISES = {
    "global": lambda loop, obs: obs + np.random.normal(0, 0.1, obs.shape),
    "held": lambda loop, obs: obs + loop.generator.normal(0, 0.5, obs.shape),
    "one python number": lambda loop, obs: obs + random.gauss(0, 0.1),
    "uniform, for all rows": lambda loop, obs: obs + loop.generator.uniform(-1, 1, 4),
    "proportional": lambda loop, obs: obs * loop.generator.normal(1, 0.2, obs.shape),
}
SLIPS = {
    "scale": lambda obs: 1.5 * obs,
    "shift": lambda obs: obs + 0.3,
    "normalizer": lambda obs: (obs - [0.5, -0.5, 0, 0.1]) / [2, 0.7, 1, 1.2],
    "/ 255": lambda obs: obs / 255,
    "sine": lambda obs: np.sin(7 * obs @ np.cos(np.arange(16.0).reshape(4, 4))),
}


def loop_with(prepare, epsilon=0.0, act=plain, **options):
    def explore(loop, obs):
        if epsilon and np.random.rand() < epsilon:
            return np.random.uniform(-5, 5, (len(obs), 2))
        return loop.net(torch.tensor(prepare(loop, obs.numpy())).float()).numpy()

    loop = Loop(explore, act, **options)
    loop.generator = np.random.default_rng(99)  # With the env's seed, its noise would be the observation itself.
    return loop


@pytest.mark.parametrize("rows", [None, 16])
@pytest.mark.parametrize("noise", NOISES)
def test_a_loop_that_only_adds_noise_is_scored_as_one_without(noise, rows):
    assert train(loop_with(NOISES[noise], rows=rows), batches=45) == score_without_noise(rows)


@pytest.mark.parametrize("rows", [None, 16])
@pytest.mark.parametrize("draw", ["epsilon", "noise"])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_behind_a_draw_is_refused_and_the_advice_works(slip, draw, rows):
    def prepare(loop, obs):
        return NOISES["global"](loop, SLIPS[slip](obs)) if draw == "noise" else SLIPS[slip](obs)

    def mended(loop, obs):
        return loop.net(torch.tensor(SLIPS[slip](obs.numpy())).float())

    epsilon = 0.3 * (draw == "epsilon")
    with pytest.raises(EvalError, match="acts_as_training"):  # Later than twenty acting batches, it would only warn.
        train(loop_with(prepare, epsilon, rows=rows), batches=45)
    assert np.isfinite(train(loop_with(prepare, epsilon, mended, rows=rows), batches=25))


def test_the_envs_own_draws_excuse_nothing():
    def prepare(loop, obs):
        return obs + loop.env.np_random.normal(0, 0.1, obs.shape)

    with pytest.raises(EvalError, match="acts_as_training"):
        train(loop_with(prepare), batches=8)


def test_the_line_says_that_noisy_observations_were_not_compared(caplog):
    with caplog.at_level(logging.INFO):
        train(loop_with(NOISES["held"]), batches=25)
    assert "Not compared: observations, since they differ from ours by what may be noise" in said(caplog)[0]


def test_watching_the_generators_leaves_training_bit_identical():
    def outcome(listens):
        loop = loop_with(lambda loop, obs: NOISES["held"](loop, NOISES["one python number"](loop, obs)), 0.3)
        train(loop, batches=45) if listens else fit(loop, max_steps=45)
        return np.array(loop.sent).tolist(), random.random(), np.random.rand(), loop.generator.random()

    assert outcome(listens=True) == outcome(listens=False)


def steps_to_a_refusal(change, seed, shape, memory):
    """None if there is none. `memory` is how much of an observation is left in the next."""
    generator, test = np.random.default_rng(seed), AddedNoise()
    obs, steps = generator.normal(size=shape), 0
    while test.is_open:
        obs, steps = memory * obs + np.sqrt(1 - memory**2) * generator.normal(size=shape), steps + 1
        if test.add(change(generator, obs).ravel(), obs.ravel()):
            return steps
    return None


@pytest.mark.parametrize("memory", [0, 0.98])
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (16, 4)])
@pytest.mark.parametrize(
    "noise",
    [
        lambda generator, obs: obs + generator.normal(0, 0.1, obs.shape),
        lambda generator, obs: obs + generator.laplace(0, 3),
        lambda generator, obs: obs * generator.uniform(0.5, 1.5, obs.shape),
    ],
)
def test_noise_is_refused_for_no_seed(noise, shape, memory):
    assert not any(steps_to_a_refusal(noise, seed, shape, memory) for seed in range(100))


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("spread", [0, 0.1])
@pytest.mark.parametrize("slip", SLIPS)
def test_each_slip_is_refused_for_every_seed(slip, spread, rows):
    def change(generator, obs):
        return SLIPS[slip](obs) + generator.normal(0, spread, obs.shape)

    steps = [steps_to_a_refusal(change, seed, (rows, 4), 0) for seed in range(50)]
    assert None not in steps
    assert np.median(steps) <= 16


def running_normalizer():
    statistics = gym.wrappers.utils.RunningMeanStd()

    def normalize(obs):
        statistics.update(obs[None])
        return (obs - statistics.mean) / np.sqrt(statistics.var + 1e-8)

    return normalize


def steps_to_a_refusal_in(name, change, seed):
    env, test, steps = gym.make(name), AddedNoise(), 0
    env.reset(seed=seed), env.action_space.seed(seed)
    while test.is_open:
        obs, _, has_ended, *_ = env.step(env.action_space.sample())
        obs, steps = env.reset()[0] if has_ended else obs, steps + 1
        if test.add(change(obs), obs):
            return steps
    return None


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("make", [running_normalizer, lambda: np.tanh, lambda: np.flip])
def test_a_change_that_is_no_fixed_line_is_refused_in_a_real_env(make, name):
    assert all(steps_to_a_refusal_in(name, make(), seed) in range(20) for seed in range(20))
