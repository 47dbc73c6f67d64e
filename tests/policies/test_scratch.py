"""What a call writes and no later call reads does not tie a policy to the whole batch. A read is never missed."""

from enum import Enum

import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import SEED, Spy, mlp
from tests.policies.test_windows import Drift
from tests.rollout.test_batching import Long, costly, play, usual  # noqa: F401 (a fixture)

Phase = Enum("Phase", "NEAR FAR")


class Scheduler:
    def set_timesteps(self, count):
        self.count, self.timesteps = count, torch.arange(count).flip(0)


class Denoises(nn.Module):
    """As with diffusers' schedulers, each call first sets the time steps."""

    def __init__(self, charge):
        super().__init__()
        self.net, self.scheduler, self.charge = mlp(2, 2, 512), Scheduler(), charge

    def forward(self, obs):
        self.scheduler.set_timesteps(2)
        self.action = torch.randn_like(self.charge(obs))
        for time in self.scheduler.timesteps:
            self.action = self.action * 0.1 * time + self.net(obs + self.action)
        return self.action


def test_a_denoiser_with_a_scheduler_drops_its_idle_rows_and_no_bit_changes(monkeypatch, costly):  # noqa: F811
    charge, calls = costly
    policy = Denoises(charge)
    episodes = play(monkeypatch, True, policy, deterministic=False)
    assert usual(calls) == (8, 2)
    assert episodes == play(monkeypatch, False, policy, deterministic=False, skip_checks=["row_mixing"])
    assert not vars(policy.scheduler)


@pytest.mark.parametrize("samples", [False, True])
def test_a_policy_without_state_is_tried_on_the_whole_batch_only_once(samples):
    spy = Spy()

    def policy(obs):
        spy(len(obs))
        return -0.1 * obs + (torch.randn_like(obs) if samples else 0)

    evaluate(policy, Drift, max_episode_steps=1, deterministic=not samples)
    assert spy.seen.count(32) == 2  # The second is the one step.


class Counts(Drift):
    """The observation holds the step's number. Each episode earns the sum of its actions, over 12 steps."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(2, self.time, np.float32), float(action[0]), self.time == 12, False, {}


class Recalls:
    """It reads what the last call wrote at the step with the number 9 only, which no trial call is like."""

    def __init__(self, write, read):
        self.write, self.read, self.last = write, read, None

    def __call__(self, obs):
        action = obs * 0 + (0.5 * self.read(self.last) if obs[0, 0] == 9 else 0)
        self.last = self.write(obs)
        return action


def swallowing(last):
    try:
        return 1.0 if last else 0.0
    except Exception:
        return 0.0


def trying_a_sum(last):
    try:
        return 0.0 + last
    except TypeError:
        return 0.0


READS = {
    "a sum that may fail": (lambda obs: obs[0, 0].item() / 8, trying_a_sum),
    "arithmetic": (lambda obs: obs / 8, lambda last: last),
    "a torch function": (lambda obs: obs / 8, torch.abs),
    "equality": (lambda obs: str(obs[0, 0].item()), lambda last: last == "8.0"),
    "a key": (lambda obs: obs[0, 0].item(), lambda last: last in {8.0}),
    "text": (lambda obs: obs[0, 0].item(), lambda last: f"{last}" == "8.0"),
    "a type": (lambda obs: obs + 1, lambda last: isinstance(last, torch.Tensor)),
    "an attribute that may be missing": (lambda obs: obs + 1, lambda last: hasattr(last, "shape")),
    "an error that is swallowed": (lambda obs: obs[0, 0].item(), swallowing),
    "None": (lambda obs: None if obs[0, 0] == 8 else obs + 1, lambda last: last is None),
    "an enum": (lambda obs: Phase.FAR if obs[0, 0] == 8 else Phase.NEAR, lambda last: last is Phase.FAR),
}


@pytest.mark.parametrize(("write", "read"), READS.values(), ids=READS)
def test_a_rare_read_gets_the_value_of_the_last_call(write, read):
    with Evaluator(Counts, num_episodes=8) as evaluator:
        returns = [evaluator.evaluate(Recalls(write, read)).returns.tolist() for _ in range(2)]
    assert returns == [[0.5] * 8] * 2


def test_a_costly_policy_that_reads_its_scratch_data_keeps_its_rows(monkeypatch, costly):  # noqa: F811
    class HalfEndSoon(Counts):
        def reset(self, *, seed=None, options=None):
            self.is_short = (seed - SEED) % 2 == 1
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, is_over, *rest = super().step(action)
            return observation, reward, is_over or (self.is_short and self.time == 2), *rest

    charge, calls = costly
    policy = Recalls(lambda obs: charge(obs)[0, 0].item() / 8, lambda last: last)
    assert [each.reward for each in play(monkeypatch, True, policy, HalfEndSoon)] == [0.5, 0] * 16
    assert [rows for rows, _ in calls[-9:-6]] == [32] * 3  # The last steps, before the calls on later observations.


def test_a_value_that_is_only_passed_on_reaches_the_users_list_as_it_was():
    log = []

    def read(last):
        log.append(last)
        return 0.0

    evaluate(Recalls(lambda obs: obs[0, 0].item(), read), Counts, num_episodes=8)
    assert log == [8.0]


def test_an_error_of_the_policys_own_is_told_with_its_step():
    with pytest.raises(EvalError, match=f"seed {SEED}.*step 10.*ZeroDivisionError"):
        evaluate(Recalls(lambda obs: obs + 1, lambda last: 1 // 0), Counts, num_episodes=8)


@pytest.mark.parametrize("num_envs", [1, 6, 32])
def test_a_memory_behind_a_test_of_its_type_is_refused(num_envs):
    class Smooths:
        last = None

        def __call__(self, obs):
            self.last = 0.2 * obs + 0.8 * self.last if type(self.last) is torch.Tensor else obs
            return -0.1 * self.last

    with pytest.raises(EvalError, match="depends on its earlier calls"):
        evaluate(Smooths(), Drift, num_envs=num_envs)
