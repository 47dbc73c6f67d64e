"""A `reset()` is tried first, on a copy that is thrown away. It is used only if calls write to what it has blanked."""

from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError
from tests.memory_policies import Goal, History, Remembers
from tests.remembering import Digits, alone, alone_on_a_copy, close_to, played

WRAPPINGS = [lambda policy: policy, lambda policy: lambda obs: policy(obs)]


class Table:
    """`reset()` starts learning afresh."""

    def __init__(self, blank):
        self.blank = blank
        self.reset()
        for digit in range(1, 6):
            self.values[digit] = digit**2

    def reset(self):
        self.values = self.blank()

    def __call__(self, obs):
        return torch.tensor([[float(self.values[int(abs(digit)) % 10])] for digit in obs[:, 0]])


@pytest.mark.parametrize("wrap", WRAPPINGS)
@pytest.mark.parametrize("blank", [lambda: np.zeros(10), lambda: torch.zeros(10), lambda: defaultdict(float)])
def test_a_reset_that_clears_a_learned_table_is_left_alone(blank, wrap):
    table = Table(blank)
    assert played(wrap(table)) == alone(lambda obs: (obs[:, :1] <= 5) * obs[:, :1] ** 2)
    assert len(table.values) in (5, 10)
    assert table.values[3] == 9


@pytest.mark.parametrize("wrap", WRAPPINGS)
@pytest.mark.parametrize(
    "redraw", [lambda self: self.net.reset_parameters(), lambda self: setattr(self, "net", nn.Linear(2, 1))]
)
def test_a_reset_that_draws_new_weights_is_left_alone_unless_memory_remains(redraw, wrap):
    class Notes(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.past = nn.Linear(2, 1), []

        def reset(self):
            self.past = []
            redraw(self)

        def forward(self, obs):
            self.past.append(obs)
            return self.net(self.past[self.lag])

    policy = Notes()
    policy.lag, weights = -1, policy.net.weight.clone()
    assert played(wrap(policy)) == close_to(alone(policy.net))
    policy.lag = 0
    with pytest.raises(EvalError, match=r"Notes.reset\(\) changes the weights"):
        played(wrap(policy))
    assert torch.equal(policy.net.weight, weights)


def test_memory_that_training_has_written_once_is_refused_if_its_reset_cannot_be_used():
    class Collects(Goal):
        env = None

        def reset(self):
            self.start = None
            if self.env is not None:
                self.env.reset()

    policy = Collects()
    policy.env = Digits()
    policy(torch.ones(1, 2))
    with pytest.raises(EvalError, match=r"in `policy.start`.*resets or steps the env"):
        played(policy)
    assert policy.env.resets == 0


def test_a_reset_that_the_call_needs_is_used_although_there_is_no_memory():
    class Prepares:
        def reset(self):
            self.gain = 2

        def __call__(self, obs):
            return obs[:, :1] * self.gain

    assert played(Prepares()) == alone(lambda obs: obs[:, :1] * 2)


def test_a_parts_reset_is_used_where_the_outer_one_blanks_only_notes():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.calls = History(), 0

        def reset(self):
            self.calls = 0

        def forward(self, obs):
            self.calls += 1
            return self.inner(obs)

    policy = Outer()
    assert played(policy) == close_to(alone_on_a_copy(policy.inner))


def test_memory_that_only_adds_a_key_is_blanked():
    class Keyed(Remembers):
        def reset(self):
            self.notes = {}

        def forward(self, obs):
            return self.net(obs - self.notes.setdefault("start", obs))

    policy = Keyed()
    expected = close_to(alone_on_a_copy(policy))
    policy(torch.ones(1, 2))
    assert played(policy) == expected


class Diffusion(Remembers):
    def reset(self):
        self.queue = deque()

    def select_action(self, obs):
        if not self.queue:
            self.queue.extend((self.net(obs) + torch.randn(len(obs), 4)).T[..., None])
        return self.queue.popleft()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_half_played_queue_counts_as_an_empty_one(rows):
    policy = Diffusion()

    def act(obs):
        return policy.select_action(obs)

    expected = played(act, deterministic=False, num_envs=rows)
    act(torch.ones(rows, 2))
    assert played(act, deterministic=False, num_envs=rows) == expected
    with pytest.raises(EvalError, match="samples its actions"):
        played(act, num_envs=rows)
    assert len(policy.queue) == 3
