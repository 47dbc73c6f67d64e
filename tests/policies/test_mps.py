"""Apple's GPU, imitated on the CPU: it has no float64, and a generator of its own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rl_eval_callback import evaluate
from rl_eval_callback.normalizers import take_statistics
from tests.fakes import SEED, Echo, TensorCorridor

MPS = torch.device("mps")


class OnMps(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = MPS


class Imitation(TorchFunctionMode):
    """What is put on the device, or computed from what is there, becomes an `OnMps`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        given = (args, kwargs or {})
        devices = [each for each in tree_leaves(given) if isinstance(each, torch.device)]
        stays = function is not torch.Tensor.cpu and any(isinstance(each, OnMps) for each in tree_leaves(given))
        is_there = MPS in devices if devices else stays
        args, kwargs = tree_map(lambda each: torch.device("cpu") if each is MPS else each, given)
        return tree_map(lambda each: self.placed(each, is_there), function(*args, **kwargs))

    @staticmethod
    def placed(value, is_there):
        if not isinstance(value, torch.Tensor):
            return value
        if is_there and value.dtype is torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return value if isinstance(value, OnMps) == is_there else value.as_subclass(OnMps if is_there else torch.Tensor)


@pytest.fixture
def mps():
    with Imitation():
        with pytest.raises(TypeError, match="float64"):
            torch.ones(1, device=MPS).double()
        yield


def triple(obs):
    return 3 * obs.to(MPS)


@pytest.mark.parametrize(("clip_actions", "score"), [(False, 3.0), (True, 0.1)])
def test_a_policy_on_mps_acts_in_a_float64_space(mps, clip_actions, score):
    class Doubles(Echo):
        action_space = gym.spaces.Box(-0.1, 0.1, (1,), np.float64)

    assert evaluate(triple, Doubles, num_episodes=1, clip_actions=clip_actions).returns.tolist() == [score]


@pytest.mark.parametrize("policy", [triple, lambda obs: np.ones(obs.shape)], ids=["tensors", "arrays"])
def test_an_env_on_mps_is_given_float32(mps, policy):
    env = TensorCorridor(2, (3, 4), device=MPS)
    env.single_action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    assert evaluate(policy, env, num_episodes=2).returns.tolist() == [3, 4]


def test_float64_statistics_normalize_tensors_on_mps(mps):
    env = gym.wrappers.NormalizeObservation(Echo())
    env.obs_rms.mean, env.obs_rms.var = np.array([1.0]), np.array([4.0])
    normalized = take_statistics(env)(torch.tensor([[7.0]], device=MPS))
    assert (normalized.device, normalized.tolist()) == (MPS, [[3.0]])


def test_the_mps_generator_is_seeded_for_the_episodes_and_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)

    def draw():
        return torch.rand((), generator=generator).item()

    class Draws(Echo):
        def reset(self, *, seed=None, options=None):
            self.value = draw()
            return super().reset(seed=seed)

    before = generator.get_state()
    returns = evaluate(lambda obs: obs, Draws, num_episodes=2).returns.tolist()
    assert torch.equal(generator.get_state(), before)
    assert returns == [generator.manual_seed(SEED + index) and draw() for index in range(2)]
