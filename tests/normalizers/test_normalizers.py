"""Every step sees training's statistics, once, and they do not move. `Echo` observes 10; (10 - 4) / 2 = 3."""

import copy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import Corridor, Echo, Opaque, identity, mlp, plain_loop, records, sync

ENV = partial(Echo, 10.0, 4)


def score(policy=identity, env=ENV, normalizer=None, **settings):
    (reward,) = set(evaluate(policy, env, normalizer=normalizer, **{"num_episodes": 3, **settings}).returns)
    return pytest.approx(reward / 4, rel=1e-5)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([4.0]))
        self.register_buffer("std", torch.tensor([2.0]))
        self.count = 10

    def update(self, obs):
        self.count += len(obs)
        self.mean += (obs - self.mean).sum(0) / self.count

    def normalize(self, obs):
        return (obs - self.mean) / self.std


class UpdatesInTrainMode(Running):
    def forward(self, obs):
        if self.training:
            self.update(obs)
        return self.normalize(obs)


class UpdatesAfter(Running):
    def forward(self, obs):
        normalized = self.normalize(obs)
        self.update(obs)
        return normalized


class Rebinds(UpdatesAfter):
    def update(self, obs):
        self.mean = 0.5 * self.mean + 0.5 * obs.mean(0)


class UpdatesBefore(Running):
    def forward(self, obs):
        self.update(obs)
        return self.normalize(obs)


class HasAFlag(Running):
    def __init__(self):
        super().__init__()
        self._stopped = False

    def freeze(self):
        self._stopped = True

    def forward(self, obs):
        if not self._stopped:
            self.update(obs)
        return self.normalize(obs)


class HasAnArgument(Running):
    def forward(self, obs, update=True):
        if update:
            self.update(obs)
        return self.normalize(obs)


class InNumpy:
    def __init__(self):
        self.mean, self.count, self.update_stats = np.array([4.0]), 10, True

    def __call__(self, obs):
        if self.update_stats:
            self.mean = (self.mean + obs.mean(0)) / 2
        return (obs.astype(np.float64) - self.mean) / 2


@pytest.mark.parametrize("cls", [Running, UpdatesInTrainMode, UpdatesAfter, Rebinds, HasAFlag, HasAnArgument, InNumpy])
@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_normalizer_is_frozen_however_it_updates(cls, num_envs):
    normalizer = cls()
    before = {name: value for name, value in vars(normalizer).items() if isinstance(value, int)}
    assert score(normalizer=normalizer, num_envs=num_envs) == 3
    assert normalizer.mean.tolist() == [4]
    assert before.items() <= vars(normalizer).items()


@pytest.mark.parametrize("cls", [UpdatesInTrainMode, UpdatesAfter, Rebinds, HasAFlag])
@pytest.mark.parametrize("named", [False, True])
def test_a_normalizer_inside_the_policy_is_frozen_and_applied_once(cls, named):
    inner = cls()
    assert score(nn.Sequential(inner), normalizer=inner if named else None) == 3
    assert score(lambda obs: inner(obs), normalizer=inner if named else None) == 3
    assert (inner.mean.tolist(), inner.count) == ([4], 10)


def test_a_normalizer_that_the_policy_owns_but_does_not_call_is_applied():
    class Owns(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = UpdatesAfter()

        def forward(self, obs):
            return obs

    policy = Owns()
    assert score(policy, normalizer=policy.norm) == 3


def test_a_function_with_statistics_in_its_closure_is_pinned():
    statistics = {"mean": torch.tensor([4.0])}

    def normalize(obs):
        normalized = (obs - statistics["mean"]) / 2
        statistics["mean"] = obs.mean(0)
        return normalized

    assert score(normalizer=normalize) == 3
    assert statistics["mean"] == 4


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize("inside", [False, True])
def test_a_normalizer_that_updates_before_it_answers_is_refused_by_name(inside, num_envs):
    normalizer = UpdatesBefore()
    normalizer.count = 10**7
    policy, named = (nn.Sequential(normalizer, nn.Linear(1, 1)), None) if inside else (identity, normalizer)
    with pytest.raises(EvalError, match=r"updates .*`(normalizer|policy\.0)\.mean`.* before it answers"):
        evaluate(policy, ENV, normalizer=named, num_envs=num_envs)
    assert (normalizer.mean.tolist(), normalizer.count) == ([4], 10**7)


def test_a_normalizer_that_updates_only_now_and_then_is_pinned():
    class Batches(Running):
        def forward(self, obs):
            self.count += 1
            if self.count % 3 == 0:
                self.mean += 1
            return self.normalize(obs)

    assert score(normalizer=Batches()) == 3


def test_a_normalizer_that_updates_only_on_later_observations_is_refused():
    class Peak(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.tensor([1.0, 9.0]))

        def forward(self, obs):
            self.peak = torch.maximum(self.peak, obs.amax(0))
            return obs / self.peak

    with pytest.raises(EvalError, match=r"normalizer\.peak"):
        evaluate(identity, Corridor, normalizer=Peak())


def test_a_normalizer_that_first_updates_in_the_middle_of_an_episode_is_refused():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, obs):
            if (obs[:, 0] == 20).any():
                self.mean += 1
            return obs - self.mean

    with pytest.raises(EvalError, match=r"updated `normalizer\.mean` during the evaluation"):
        evaluate(identity, lambda: Corridor((30,)), normalizer=Late())


def test_the_normalizer_and_the_policy_are_each_given_their_own_float_type():
    seen = []
    normalizer, policy = UpdatesInTrainMode().double(), nn.Linear(1, 1).bfloat16()
    for module in (normalizer, policy):
        module.register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))
    evaluate(policy, Echo, normalizer=normalizer)
    assert seen[-2:] == [torch.float64, torch.bfloat16]


def test_a_normalizer_of_another_size_is_refused_with_both_sizes():
    normalizer = UpdatesInTrainMode()
    normalizer.mean = torch.zeros(5)
    with pytest.raises(EvalError, match=r"statistics are for 5 values.* observation of 2 values"):
        evaluate(identity, Corridor, normalizer=normalizer)


def filled(wrapper):
    wrapper.obs_rms.mean, wrapper.obs_rms.var, wrapper.obs_rms.count = np.array([4.0]), np.array([4.0]), 10.0
    return wrapper


def per_env():
    return wrappers.NormalizeObservation(ENV())


TRAINING = {
    "single": lambda: filled(per_env()),
    "sync": lambda: sync(lambda: filled(per_env())),
    "async": lambda: AsyncVectorEnv([lambda: filled(per_env())] * 2),
    "vector": lambda: wrappers.vector.RecordEpisodeStatistics(filled(wrappers.vector.NormalizeObservation(sync(ENV)))),
}
EVALUATION = {
    "bare": ENV,
    "single": per_env,
    "sync": lambda: sync(per_env),
    "opaque": lambda: Opaque(sync(per_env)),
    "async": lambda: AsyncVectorEnv([per_env] * 2),
    "vector": lambda: wrappers.vector.NormalizeObservation(sync(ENV)),
    "vector-async": lambda: wrappers.vector.NormalizeObservation(AsyncVectorEnv([ENV] * 2)),
}


@pytest.mark.parametrize("evaluation", EVALUATION)
@pytest.mark.parametrize("training", TRAINING)
def test_the_training_envs_statistics_are_applied_once(training, evaluation):
    env = TRAINING[training]()
    assert score(env=EVALUATION[evaluation], normalizer=env) == 3
    assert score(normalizer=env) == 3  # They have not moved.
    env.close()


@pytest.mark.parametrize("evaluation", [name for name in EVALUATION if name != "bare"])
def test_blank_statistics_are_refused(evaluation):
    with pytest.raises(EvalError, match="name the training env in `normalizer`"):
        score(env=EVALUATION[evaluation])
    with pytest.raises(EvalError, match="normalize them again"):
        score(env=EVALUATION[evaluation], normalizer=Running())


def test_a_wrapper_that_the_user_filled_and_froze_is_accepted():
    env = filled(per_env())
    env.update_running_mean = False
    assert score(env=env) == 3


def test_a_given_env_gets_its_own_statistics_back():
    env = per_env()
    assert score(env=env, normalizer=TRAINING["single"]()) == 3
    assert (env.obs_rms.count, env.update_running_mean) == (1e-4, True)


def test_statistics_are_taken_anew_for_each_evaluation():
    training = TRAINING["single"]()
    with Evaluator(per_env, num_episodes=2) as evaluator:
        evaluator.evaluate(identity, training)
        training.obs_rms.mean = np.array([0.0])
        assert evaluator.evaluate(identity, training).returns == pytest.approx([20, 20])


def test_per_env_statistics_are_pooled_by_their_counts():
    training = sync(per_env)
    for env, (mean, count) in zip(training.envs, [(0.0, 30), (4.0, 10)], strict=True):
        env.obs_rms.mean, env.obs_rms.var, env.obs_rms.count = np.array([mean]), np.array([1.0]), count
    assert score(normalizer=training) == (10 - 1) / 2  # Variance 1 within, 3 between.


def cleanrl_env(normalize_reward=True):
    env = wrappers.NormalizeObservation(wrappers.ClipAction(gym.make("Pendulum-v1")))
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -1, 1), env.observation_space)
    return (
        wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -1, 1))
        if normalize_reward
        else env
    )


def test_the_commonest_set_up_agrees_with_a_plain_loop():
    training, policy = cleanrl_env(), mlp(3, 1)
    training.reset(seed=0)
    for _ in range(50):
        training.step(np.ones(1, np.float32))

    def by_hand():
        env = cleanrl_env(normalize_reward=False)
        env.env.obs_rms, env.env.update_running_mean = copy.deepcopy(training.get_wrapper_attr("obs_rms")), False
        return env

    expected = plain_loop(by_hand, lambda obs: policy(torch.tensor(obs)[None])[0].numpy(), 3)
    assert records(evaluate(policy, cleanrl_env, normalizer=training, num_episodes=3, num_envs=1)) == expected


def test_an_env_that_lacks_the_clipping_after_the_normalizer_is_refused():
    with pytest.raises(EvalError, match="applies TransformObservation as or after it normalizes"):
        evaluate(mlp(3, 1), lambda: gym.make("Pendulum-v1"), normalizer=cleanrl_env())


@pytest.mark.parametrize("env", [Corridor, lambda: wrappers.NormalizeObservation(Corridor())])
def test_statistics_of_another_size_are_refused_with_both_sizes(env):
    with pytest.raises(EvalError, match=r"for 1 values, but .* has 2 values"):
        evaluate(identity, env, normalizer=TRAINING["single"]())


def test_an_env_without_a_normalizer_is_no_normalizer():
    with pytest.raises(EvalError, match="has no observation normalizer"):
        score(normalizer=ENV())


def test_the_training_env_is_refused_as_the_evaluation_env():
    env = TRAINING["sync"]()
    with pytest.raises(EvalError, match="is the training env"):
        score(env=env.envs[0], normalizer=env)


@dataclass(slots=True)
class Slotted:
    mean: torch.Tensor
    learning: bool = True

    def __call__(self, obs):
        normalized = (obs - self.mean) / 2
        self.mean = obs.mean(0)
        return normalized


def test_a_normalizer_with_slots_is_pinned():
    normalizer = Slotted(torch.tensor([4.0]))
    assert (score(normalizer=normalizer), normalizer.mean.item()) == (3, 4)


def test_what_freeze_switches_off_is_switched_on_again():
    class Freezes(Running):
        def freeze(self):
            self.learning = False

    normalizer = Freezes()
    normalizer.learning = True
    assert (score(normalizer=normalizer), normalizer.learning) == (3, True)


@pytest.mark.parametrize("normalizer", [InNumpy(), lambda obs: (obs - 4) / 2])
def test_a_normalizer_that_only_shares_a_name_with_a_part_of_the_policy_is_applied(normalizer):
    agent = SimpleNamespace(norm=normalizer, actor=SimpleNamespace(norm=identity))
    assert score(lambda obs: agent.actor.norm(obs), normalizer=normalizer) == 3


def test_a_normalizer_that_the_policy_calls_or_reads_is_not_applied_again():
    running, function = Running(), lambda obs: (obs - 4) / 2
    assert score(lambda obs: (obs - running.mean) / running.std, normalizer=running) == 3
    assert score(lambda obs: function(obs), normalizer=function) == 3
    assert running.mean == 4


class HandWritten(gym.ObservationWrapper):
    def __init__(self, attribute="obs_rms"):
        super().__init__(ENV())
        self.attribute = attribute
        setattr(self, attribute, RunningMeanStd(shape=(1,)))

    def observation(self, obs):
        (moments := getattr(self, self.attribute)).update(obs[None])
        return (obs - moments.mean) / moments.var


def test_a_hand_written_wrapper_is_lent_trainings_statistics_and_keeps_its_own_formula():
    training = filled(HandWritten())
    assert score(env=HandWritten, normalizer=training) == 1.5
    with pytest.raises(EvalError, match="applies HandWritten"):
        score(normalizer=training)
    with pytest.raises(EvalError, match="blank statistics"):
        score(env=HandWritten)


def test_a_wrapper_whose_mean_moves_and_cannot_be_lent_statistics_is_refused():
    with pytest.raises(EvalError, match=r"updates `HandWritten\.tracker`"):
        score(env=partial(HandWritten, "tracker"))


def test_a_numpy_normalizer_that_fails_on_a_tensor_only_after_subtracting_from_it():
    def normalize(obs):
        return (obs - np.full(1, 0.25)).astype(np.float32)

    assert evaluate(torch.nn.Identity(), Echo, normalizer=normalize, num_episodes=1).returns.tolist() == [0.75]
