"""SB3's and TorchRL's normalizers, held to what the libraries themselves compute."""

import io
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import (
    ClipTransform,
    Compose,
    GymWrapper,
    ObservationNorm,
    SerialEnv,
    TransformedEnv,
    VecNormV2,
)

from rl_eval_callback import EvalError, Evaluator, evaluate
from rl_eval_callback.normalizers import stored_statistics, take_statistics
from rl_eval_callback.support import trees
from tests.ecosystem.oracles import torchrl_loop
from tests.fakes import plain_loop, records

EPISODES = 4
KEY = ["observation"]


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=20)


def keyed_pendulum():
    env = pendulum()
    space = gym.spaces.Dict(observation=env.observation_space, raw=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda values: {"observation": values, "raw": values}, space)


def torchrl_pendulum():
    return GymWrapper(pendulum())


def torque(observations):
    """Only exact operations, so that any batch gives the same bits."""
    if isinstance(observations, dict):
        return (
            observations["observation"][..., 2:] + observations.get("raw", observations["observation"])[..., :1]
        ) / 2
    return (observations[..., 2:] + observations[..., :1]) / 2


actor = TensorDictModule(torque, KEY, ["action"])


def vec_normalize(make=pendulum, **options):
    return VecNormalize(DummyVecEnv([make] * 2), clip_obs=1.5, **options)


def transformed(*transforms, base=torchrl_pendulum):
    return TransformedEnv(base(), Compose(*transforms))


def observation_norm(standard_normal=True):
    env = transformed(ObservationNorm(in_keys=KEY, standard_normal=standard_normal))
    env.transform[0].init_stats(30)
    return env


def trained(env):
    if isinstance(env, VecNormalize):
        env.reset()
        for _ in range(30):
            env.step(np.ones((2, 1), np.float32))
    else:
        env.rollout(30, break_when_any_done=False)
    return env


def own_normalization(env):
    """The training env's own answer for one observation, without an update."""
    if isinstance(env, VecNormalize):
        return env.normalize_obs
    transform = env.transform[0]
    transform = transform.frozen_copy() if isinstance(transform, VecNormV2) else transform

    def normalize(observation):
        tensordict = TensorDict(observation=torch.as_tensor(observation), reward=torch.zeros(1))
        return transform._step(tensordict, tensordict)["observation"].numpy()

    return normalize


class Case(NamedTuple):
    factory: Callable
    bare: Callable = pendulum


CASES = {
    "VecNormalize": Case(vec_normalize),
    "VecNormalize, one key": Case(partial(vec_normalize, keyed_pendulum, norm_obs_keys=KEY), keyed_pendulum),
    "VecNormV2": Case(lambda: transformed(VecNormV2(KEY))),
    "VecNormV2, reward too": Case(lambda: transformed(VecNormV2([*KEY, "reward"], decay=0.9))),
    "ObservationNorm": Case(observation_norm),
    "ObservationNorm, multiplying": Case(partial(observation_norm, standard_normal=False)),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def oracle(case, training):
    normalize = own_normalization(training)
    return plain_loop(case.bare, lambda observation: torque(normalize(observation)), EPISODES)


def torchrl_oracle(training, after=lambda values: values):
    normalize = own_normalization(training)
    policy = TensorDictModule(lambda values: torque(after(torch.tensor(normalize(values)))), KEY, ["action"])
    return torchrl_loop(torchrl_pendulum, policy, EPISODES)


def state_of(env):
    return take_statistics(env).state()


@pytest.fixture(scope="module")
def worker_for():
    with ExitStack() as stack:
        yield cache(lambda env: stack.enter_context(Evaluator(env, num_episodes=EPISODES, num_workers=1)))


@every_case
def test_a_bare_env_gets_trainings_statistics_here_and_in_a_worker(case, worker_for):
    training = trained(case.factory())
    expected = oracle(case, training)
    assert expected != plain_loop(case.bare, torque, EPISODES)
    assert records(evaluate(torque, case.bare, normalizer=training, num_episodes=EPISODES)) == expected
    assert records(worker_for(case.bare).evaluate(torque, training)) == expected


@every_case
def test_an_env_from_the_same_factory_applies_trainings_statistics_once_and_pays_raw_rewards(case):
    training, env = trained(case.factory()), case.factory()
    before = state_of(training), state_of(env)
    result = evaluate(torque, env, normalizer=training, num_episodes=EPISODES)
    expected = oracle(case, training) if isinstance(env, VecNormalize) else torchrl_oracle(training)
    np.testing.assert_allclose(records(result), expected, rtol=1e-6)  # These envs round rewards to float32.
    assert trees.same((state_of(training), state_of(env)), before)


@every_case
def test_stored_statistics_load_safely_and_go_back_into_an_env(case):
    training, file = trained(case.factory()), io.BytesIO()
    expected = oracle(case, training)
    state = state_of(training)
    trained(training)  # The copy must not move with it.
    torch.save(state, file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    statistics = stored_statistics(stored)
    assert records(evaluate(torque, case.bare, normalizer=statistics, num_episodes=EPISODES)) == expected
    resumed = case.factory()
    statistics.restore(resumed)
    assert oracle(case, resumed) == expected


def test_a_pickled_vec_normalize_needs_no_env():
    training = trained(vec_normalize())
    result = evaluate(torque, pendulum, normalizer=pickle.loads(pickle.dumps(training)), num_episodes=EPISODES)
    assert records(result) == oracle(CASES["VecNormalize"], training)


def test_a_lone_transform_serves_a_torchrl_actor_on_either_kind_of_env():
    training = trained(CASES["VecNormV2"].factory())
    play = partial(evaluate, actor, normalizer=training.transform[0], num_episodes=EPISODES)
    assert records(play(pendulum)) == oracle(CASES["VecNormV2"], training)
    assert records(play(torchrl_pendulum)) == torchrl_oracle(training)


def test_transforms_after_the_normalizer_need_the_factory():
    def make():
        return transformed(VecNormV2(KEY), ClipTransform(KEY, low=-0.5, high=0.5))

    training = trained(make())
    expected = torchrl_oracle(training, lambda values: values.clamp(-0.5, 0.5))
    with Evaluator(make, num_episodes=EPISODES, num_workers=1) as worker:
        assert records(worker.evaluate(actor, training)) == expected
    for normalizer in (training, training.transform[0]):
        with pytest.raises(EvalError, match="applies ClipTransform as or after it normalizes"):
            evaluate(actor, torchrl_pendulum, normalizer=normalizer)


def test_an_observation_norm_without_statistics_borrows_trainings():
    training = observation_norm()
    env = transformed(ObservationNorm(in_keys=KEY))
    assert records(evaluate(actor, env, normalizer=training, num_episodes=EPISODES)) == torchrl_oracle(training)


def test_each_rows_own_moments_are_pooled():
    training = transformed(VecNormV2(KEY, decay=1.0), base=lambda: SerialEnv(3, torchrl_pendulum))
    seen = []
    update = training.transform[0]._stateful_update
    training.transform[0]._stateful_update = lambda data: (seen.append(data["observation"].clone()), update(data))
    training.rollout(10)
    normalized = take_statistics(training)(torch.cat(seen))
    torch.testing.assert_close(normalized.mean(0), torch.zeros(3), atol=1e-4, rtol=0)
    torch.testing.assert_close(normalized.std(0, correction=0), torch.ones(3), atol=1e-3, rtol=0)


def test_statistics_that_have_seen_nothing_change_nothing():
    result = evaluate(torque, pendulum, normalizer=CASES["VecNormV2"].factory(), num_episodes=EPISODES)
    assert records(result) == plain_loop(pendulum, torque, EPISODES)


def test_a_transform_inside_the_policy_is_applied_once():
    training = observation_norm()
    policy = TensorDictSequential(training.transform[0].clone(), actor)
    assert records(evaluate(policy, pendulum, num_episodes=EPISODES)) == oracle(CASES["ObservationNorm"], training)
    with pytest.raises(EvalError, match="leave `normalizer` out"):
        evaluate(policy, pendulum, normalizer=policy[0])


def hidden_normalizer():
    return SerialEnv(2, lambda: transformed(VecNormV2(KEY)))


REFUSED = {
    "sb3 blank": ("blank statistics", lambda: evaluate(torque, vec_normalize)),
    "torchrl blank": ("blank statistics", lambda: evaluate(torque, CASES["VecNormV2"].factory)),
    "a model's own": ("name the training env", lambda: evaluate(PPO("MlpPolicy", vec_normalize()), pendulum)),
    "hidden": ("sub-envs apply VecNormV2", lambda: evaluate(torque, hidden_normalizer)),
    "hidden in training": ("whole batch", lambda: evaluate(torque, pendulum, normalizer=hidden_normalizer())),
    "uninitialised": ("init_stats", lambda: evaluate(torque, pendulum, normalizer=ObservationNorm(in_keys=KEY))),
    "stateless": ("stateful=True", lambda: evaluate(torque, pendulum, normalizer=VecNormV2(KEY, stateful=False))),
    "another size": ("statistics are for", lambda: evaluate(torque, "CartPole-v1", normalizer=observation_norm())),
}


@pytest.mark.parametrize(("message", "attempt"), REFUSED.values(), ids=REFUSED)
def test_statistics_that_would_be_wrong_are_refused(message, attempt):
    with pytest.raises(EvalError, match=message):
        attempt()
