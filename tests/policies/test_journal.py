"""What our calls change in a live policy is put back. What others change stays."""

import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Echo
from tests.remembering import Digits, alone, close_to, played


def first_digit(obs):
    return obs[:, :1]


class Notes(nn.Module):
    def __init__(self, notes, write):
        super().__init__()
        self.notes, self.write = notes, write

    def forward(self, obs):
        self.write(self.notes, obs)
        return first_digit(obs)


@dataclass(slots=True)
class Log:
    entries: list = field(default_factory=list)
    calls: int = 0


NOTES = {
    "list": (lambda: [0], lambda notes, obs: notes.append(obs)),
    "long list": (lambda: list(range(5000)), lambda notes, obs: notes.append(obs)),
    "middle of a long list": (lambda: list(range(5000)), lambda notes, obs: notes.__setitem__(17, obs)),
    "full deque": (lambda: deque([1, 2], 2), lambda notes, obs: notes.append(obs)),
    "counter": (lambda: Counter(a=1), lambda notes, obs: notes.update(obs.flatten().tolist())),
    "defaultdict": (lambda: defaultdict(list, a=[1]), lambda notes, obs: [notes[key].append(1) for key in "ab"]),
    "recency": (lambda: OrderedDict(a=1, b=2), lambda notes, obs: notes.move_to_end("a")),
    "evicted": (lambda: {"a": 1, "b": 2}, lambda notes, obs: notes.pop("a", None)),
    "set": (lambda: {0}, lambda notes, obs: notes.add(obs.sum().item())),
    "array": (lambda: np.zeros(10), lambda notes, obs: np.add.at(notes, obs.long().numpy(), 1)),
    "tensor": (lambda: torch.zeros(()), lambda notes, obs: notes.add_(len(obs))),
    "gauge": (lambda: torch.zeros(2), lambda notes, obs: notes.copy_(obs.mean(0))),
    "tensordict": (lambda: TensorDict(seen=torch.zeros(2)), lambda notes, obs: notes.set("seen", obs[0])),
    "slots": (Log, lambda notes, obs: (notes.entries.append(1), setattr(notes, "calls", notes.calls + 1))),
    "namespace": (SimpleNamespace, lambda notes, obs: setattr(notes, "last", obs)),
    "rare": (list, lambda notes, obs: notes.append(1) if (obs == 9).any() else None),
}


def shown(notes):
    return repr(notes.to_dict() if isinstance(notes, TensorDict) else notes)


@pytest.mark.parametrize("kind", NOTES)
def test_notes_that_a_policy_keeps_are_no_memory_and_are_put_back(kind):
    make, write = NOTES[kind]
    policy = Notes(make(), write)
    assert played(policy) == alone(first_digit)
    assert shown(policy.notes) == shown(make())


class Entries(list):
    pass


@pytest.mark.parametrize("make", [Entries, threading.local, lambda: torch.distributions.Normal(0, 1)])
def test_the_attributes_of_containers_and_of_a_librarys_objects_are_put_back(make):
    policy = Notes(make(), lambda notes, obs: setattr(notes, "loc", obs))
    policy.notes.loc = "training's"
    assert played(policy) == alone(first_digit)
    assert policy.notes.loc == "training's"


def test_notes_are_put_back_after_an_error():
    def write(notes, obs):
        notes.append(1)
        assert len(notes) < 100

    policy = Notes([0], write)
    with pytest.raises(EvalError, match="AssertionError"):
        played(policy, env_kwargs={"shortest": 200})
    assert policy.notes == [0]


def test_a_policy_that_plans_by_gradients_leaves_trainings_alone():
    energy = nn.Linear(2, 1)
    energy.weight.data, energy.weight.grad = torch.tensor([[2.0, 3]]), torch.ones(1, 2)

    @torch.enable_grad()
    def policy(obs):
        energy(obs.requires_grad_()).sum().backward()
        return first_digit(obs.grad)

    assert played(policy) == alone(lambda obs: [[2]])
    assert (energy.weight.grad.tolist(), energy.bias.grad) == ([[1, 1]], None)


def test_what_is_cached_on_first_use_is_no_memory():
    class Cached(nn.Module):
        @cached_property
        def gain(self):
            return torch.tensor(2.0)

        def forward(self, obs):
            return first_digit(obs) * self.gain

    policy = Cached()
    assert played(policy) == alone(lambda obs: first_digit(obs) * 2)
    assert "gain" not in vars(policy)


def test_a_lazy_layer_is_played_and_can_still_be_trained():
    policy = nn.LazyLinear(1)
    ours = played(policy)
    policy(torch.ones(1, 2)).sum().backward()
    assert policy.weight.grad.tolist() == [[1, 1]]
    assert ours == close_to(alone(policy))


def test_a_lazy_layers_weights_follow_trainings_seed():
    def weights(seed):
        torch.manual_seed(seed)
        played(policy := nn.LazyLinear(1))
        assert policy.in_features == 2
        return policy.weight.tolist()

    assert weights(1) == weights(1) != weights(2)


def test_a_module_that_only_running_reveals_is_isolated():
    norm = nn.BatchNorm1d(2, eps=1e-12)
    reference = weakref.ref(norm)
    assert played(lambda obs: first_digit(reference()(obs))) == close_to(alone(first_digit))
    assert (norm.training, norm.running_mean.tolist()) == (True, [0, 0])


STEPS = 5 + 6 + 7 + 8 + 5


@pytest.mark.parametrize("policy_writes_too", [False, True])
def test_what_on_step_writes_on_the_policy_stays(policy_writes_too):
    policy = Notes([], lambda notes, obs: notes.append("policy") if policy_writes_too else None)
    policy.steps, policy.counts, policy.visits = 0, Counter(), torch.zeros(())

    def on_step(info):
        policy.steps += 1
        policy.counts["steps"] += 1
        policy.visits += 1
        policy.notes.append("hook")

    assert played(policy, on_step=on_step) == alone(first_digit)
    assert (policy.steps, policy.counts["steps"], policy.visits.item()) == (STEPS, STEPS, STEPS)
    assert policy.notes == ["hook"] * STEPS


def test_what_on_step_writes_stays_across_the_rounds_of_a_policy_with_memory():
    class Sums(nn.Module):
        total = steps = 0

        def reset(self):
            self.total = 0

        def forward(self, obs):
            self.total = self.total + first_digit(obs)
            return self.total

    policy = Sums()
    played(policy, on_step=lambda info: setattr(policy, "steps", policy.steps + 1))
    assert (policy.steps, policy.total) == (STEPS, 0)


@pytest.mark.parametrize("during", ["the policy's call", "the env's step"])
def test_what_another_thread_writes_stays(during):
    policy = Notes([], lambda notes, obs: None)
    policy.replay, policy.frames, written = [], 0, []
    stop, wrote = threading.Event(), threading.Condition()

    def collect():
        while not stop.wait(0.001):
            with wrote:
                policy.replay.append(policy.frames)
                policy.frames += 1
                written.append(1)
                wrote.notify_all()

    def wait_for_a_write(*_):
        with wrote:
            wrote.wait(10)

    if during == "the policy's call":
        policy.write = wait_for_a_write
    thread = threading.Thread(target=collect)
    thread.start()
    try:
        assert played(policy, on_step=wait_for_a_write if during == "the env's step" else None) == alone(first_digit)
    finally:
        stop.set()
        thread.join()
    assert policy.replay == list(range(len(written)))
    assert policy.frames == len(written)


def test_a_list_that_the_users_function_closes_over_keeps_what_was_played():
    seen = []
    evaluate(lambda obs: seen.append(len(obs)) or first_digit(obs), Digits, num_episodes=1)
    assert seen == [1] * 5


def test_a_log_that_a_function_with_memory_closes_over_is_kept():
    calls = []

    def policy(obs, state=None):
        calls.append(state is None)
        return obs, 1

    assert evaluate(policy, Echo, env_kwargs={"length": 3}, num_episodes=1).returns.tolist() == [3]
    assert calls == [True, False, False]
