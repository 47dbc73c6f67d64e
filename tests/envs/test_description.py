"""An env's description names the attributes in which two envs differ, and can be sent to another process."""

import pickle
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback.envs.description import REPLAY, Description, describe
from tests.fakes import Echo


def test_two_envs_of_one_id_are_alike_until_an_attribute_is_set():
    one, other = gym.make("Pendulum-v1"), gym.make("Pendulum-v1")
    assert pickle.loads(pickle.dumps(describe(one))) == describe(other)
    other.unwrapped.m = 0.2
    assert [path[1:] for path in describe(one).differences(describe(other))] == [("m",)]


@pytest.mark.parametrize(
    ("hold", "path"),
    [
        (lambda value: {"lanes": [{"width": value}]}, ("lanes", 0, "width")),
        (lambda value: SimpleNamespace(map=np.full(9, value), lock=threading.Lock()), ("map",)),
        (lambda value: lambda: value, ("value",)),
        (lambda value: list(range(999)) + [value], ()),  # noqa: RUF005
        (np.random.default_rng, ()),
        (gym.spaces.Discrete, ("n",)),
    ],
)
def test_a_difference_is_found_wherever_the_value_lies(hold, path):
    one, same, other = (describe(Echo(hold(value))) for value in (1, 1, 2))
    assert (one.differences(same), one.differences(other)) == (set(), {(0, "value", *path)})


def test_an_endless_or_hostile_attribute_does_not_stop_it():
    class Hostile:
        def __getattribute__(self, name):
            raise ImportError(name)

    chain = None
    for _ in range(50_000):
        chain = SimpleNamespace(next=chain)
    env = Echo([chain, Hostile()])
    env.itself = env
    assert describe(env).attributes[0, "length"] == "1"


def test_a_replay_is_part_of_it():
    assert Description({}, (1, 2)).differences(Description({}, (1, 3))) == {REPLAY}
