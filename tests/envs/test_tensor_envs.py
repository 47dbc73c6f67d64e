"""The path for envs on an accelerator, with the CPU standing in for one."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from rl_eval_callback import EvalError, evaluate
from rl_eval_callback.envs import batched
from tests.fakes import Echo, TensorCorridor, mlp, sync


@pytest.fixture(autouse=True)
def no_host_devices(monkeypatch):
    monkeypatch.setattr(batched, "HOST_DEVICES", ())


class Counts(TorchFunctionMode):
    READS = frozenset({"item", "tolist", "numpy", "cpu", "nonzero", "__float__", "__int__", "__bool__", "__index__"})

    def __init__(self):
        super().__init__()
        self.reads = self.calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        self.reads += function.__name__ in self.READS
        return function(*args, **(kwargs or {}))


def counted(rows, length):
    env = TensorCorridor(rows, (2, length), lambda t, n: {"success": t == n, "cost": t, "metrics": {"size": n}})
    with Counts() as counts:
        evaluate(mlp(2, 2), env, num_episodes=rows, info_keys={"cost": "sum"})
    return counts


def test_each_step_reads_from_the_device_once_and_never_loops_over_rows():
    assert counted(4, 30).reads - counted(4, 10).reads == 20
    assert counted(400, 10).calls == counted(4, 10).calls


def test_a_non_finite_value_on_the_device_is_found():
    env = TensorCorridor(2, (4, 5))
    with pytest.raises(EvalError, match=r"non-finite action in episode 1 \(seed 1000001\), step 3"):
        evaluate(lambda obs: torch.where((obs[:, :1] == 2) & (obs[:, 1:] == 5), math.nan, obs), env)
    env.reward[0] = math.inf
    with pytest.raises(EvalError, match=r"non-finite reward in episode 0 \(seed 1000000\), step 1"):
        evaluate(mlp(2, 2), env)


@pytest.mark.parametrize("value", [0.5, np.float32(0.5), np.array(0.5), torch.tensor(0.5)], ids=repr)
def test_an_entry_of_a_batchs_observation_that_has_no_rows_is_named(value):
    class WithClock(gym.vector.VectorWrapper):
        def reset(self, **keywords):
            observations, info = self.env.reset(**keywords)
            return {"place": observations, "extra": {"clock": value}}, info

    with pytest.raises(EvalError, match=r"`observation\['extra'\]\['clock'\]` has no entry for each of its 2 rows"):
        evaluate(lambda obs: obs["place"], lambda: WithClock(sync(Echo)), num_episodes=2)
