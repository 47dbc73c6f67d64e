"""Memory is found by what changes, in whatever it is kept and whatever that is called."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rl_eval_callback import EvalError
from tests.remembering import alone, played

# Each container is made around a value, and comes with the way to read it and to replace it.


def item(container, key):
    return container, lambda each: each[key], lambda each, value: each.__setitem__(key, value)


def attribute(owner, name, value):
    setattr(owner, name, value)
    return owner, lambda each: getattr(each, name), lambda each, value: setattr(each, name, value)


def buffer(name, value):
    module = nn.Module()
    if isinstance(value, torch.Tensor):
        module.register_buffer(name, value)
    return attribute(module, name, value)


def closure(name, value):
    def access(*new):
        nonlocal value
        if new:
            (value,) = new
        return value

    return access, lambda each: each(), lambda each, value: each(value)


CONTAINERS = {
    "list": lambda name, value: item([None, value], 1),
    "deque": lambda name, value: item(deque([value], maxlen=2), 0),
    "dict": lambda name, value: item({name: value}, name),
    "tuple": lambda name, value: (([value],), lambda each: each[0][0], lambda each, new: each[0].__setitem__(0, new)),
    "namespace": lambda name, value: attribute(SimpleNamespace(), name, value),
    "slots": lambda name, value: attribute(type("Slots", (), {"__slots__": (name,)})(), name, value),
    "submodule": lambda name, value: attribute(nn.Module(), name, value),
    "buffer": buffer,
    "closure": closure,
}


def summed(state, obs):
    total = state + obs
    return total, total


def appended(state, obs):
    state.append(obs)
    return state, sum(state)


def counted(state, obs):
    return state + 1, obs * (state + 1)


def delayed(state, obs):
    return obs, obs if state is None else state


# The blank state, and the step from (state, observation) to (state, action).
MEMORIES = {
    "sum": (lambda: torch.zeros(1, 1), summed),
    "history": (list, appended),
    "window": (lambda: deque(maxlen=2), appended),
    "count": (int, counted),
    "previous": (lambda: None, delayed),
}

MISLEADING = ["running_mean", "count", "frozen", "obs_rms", "cache", "replay_buffer", "env", "trainer", "_modules_"]
NAMES = st.sampled_from(MISLEADING) | st.from_regex(r"_?[a-z]{1,6}[0-9]", fullmatch=True)
NESTINGS = st.lists(st.tuples(st.sampled_from(sorted(CONTAINERS)), NAMES), max_size=4)


def policy_with(memory, nesting, name, has_reset):
    """The policy, what blanks it, and what lists each object on the way to its memory."""
    blank, advance = MEMORIES[memory]
    value, accessors = blank(), []
    for kind, key in nesting:
        value, *access = CONTAINERS[kind](key, value)
        accessors.insert(0, access)

    def chain(policy):
        found = [policy]
        for read, _ in accessors:
            found.append(read(found[-1]))
        return found

    def store(policy, state):
        accessors[-1][1](chain(policy)[-2], state)

    class Policy(nn.Module):
        def forward(self, obs):
            state, action = advance(chain(self)[-1], obs[:, :1])
            store(self, state)
            return action

    if has_reset:
        Policy.reset = lambda self: store(self, blank())
    policy, *access = attribute(Policy(), name, value)
    accessors.insert(0, access)
    return policy, lambda: store(policy, blank()), lambda: chain(policy)


def contents(state):
    return [each.tolist() for each in state] if isinstance(state, list | deque) else repr(state)


@settings(max_examples=150)
@given(st.sampled_from(sorted(MEMORIES)), NESTINGS, NAMES, st.booleans(), st.sampled_from([1, 3]), st.integers(0, 2))
def test_memory_is_blanked_or_refused_and_training_gets_its_own_back(memory, nesting, name, has_reset, rows, steps):
    policy, blank, chain = policy_with(memory, nesting, name, has_reset)
    expected = alone(policy, blank)
    blank()
    for step in range(steps):
        policy(torch.full((rows, 2), step + 1.0))
    objects, state = chain(), contents(chain()[-1])

    if has_reset:
        assert played(policy, num_envs=rows) == expected
    else:
        with pytest.raises(EvalError, match="keeps state between calls"):
            played(policy, num_envs=rows)

    assert list(map(id, chain())) == list(map(id, objects))
    assert contents(chain()[-1]) == state
