"""A snapshot acts as the live policy does, and holds only what the policy can reach."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.workers.snapshot import opened, snapshot
from tests.fakes import Echo, mlp, sync
from tests.training import Climber, fit

OBS = torch.linspace(-1, 1, 12).reshape(4, 3)
TEMPERATURE = 1.0


class Replay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("observations", torch.zeros(10**6))


class Heavy(Climber):
    def __init__(self):
        super().__init__(gain=2.0)
        self.net, self.critic, self.replay = mlp(3, 1, width=8), mlp(3, 1, width=1000), Replay()
        self.experience, self.transitions = np.zeros(10**6), [(1.0, 2.0)] * 10**4
        self.register_buffer("priorities", torch.zeros(10**6))
        self.envs, self.lock = sync(Echo), threading.Lock()
        self.envs.envs[0].socket = threading.Lock()
        self.optimizer, self.offset = torch.optim.Adam(self.critic.parameters()), 0.5

    def forward(self, obs):
        return self.scaled(self.net(obs)) + self.offset + self.global_step + self.envs.single_action_space.shape[0]

    def scaled(self, actions):
        return actions * self.hparams.gain * TEMPERATURE


def copied_output(policy, obs=OBS):
    with opened(snapshot(Agent.of(policy))) as agent:
        return agent.policy(obs)


@pytest.mark.parametrize(
    "select", [lambda module: module, lambda module: module.forward, lambda module: lambda obs: module(obs)]
)
def test_replay_buffers_critics_optimizers_and_envs_are_left_behind(select):
    trainer = fit(module := Heavy(), max_steps=3)
    assert len(snapshot(Agent.of(select(module)))) < 20_000
    assert trainer.global_step == 3
    assert torch.equal(copied_output(select(module)), module(OBS))


def test_a_global_of_an_importable_module_travels_with_its_value_at_the_time(monkeypatch):
    module = Heavy()
    monkeypatch.setitem(globals(), "TEMPERATURE", 7.0)
    payload, expected = snapshot(Agent.of(module)), module(OBS)
    monkeypatch.undo()
    with opened(payload) as agent:
        assert torch.equal(agent.policy(OBS), expected)
    assert TEMPERATURE == 1


def test_what_was_left_out_fails_loudly():
    module = Heavy()
    with pytest.raises(EvalError, match=r"Heavy\.experience, which was not copied"):
        copied_output(lambda obs: vars(module)["".join(["exper", "ience "]).strip()][0])


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = nn.Parameter(net[0].weight.detach().T)
    return net


def hooked():
    net = nn.Linear(3, 2)
    net.register_forward_hook(lambda _, given, output: output * 2)
    return net


class OwnNorm(nn.BatchNorm1d):
    pass


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, obs):
        return self.lstm(obs)[0]


@pytest.mark.parametrize(
    "build",
    [
        tied,
        hooked,
        Recurrent,
        lambda: OwnNorm(3).eval(),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
        lambda: torch.jit.script(mlp(3, 2)),
        lambda: nn.Sequential(torch.compile(mlp(3, 2), backend="eager")),
    ],
)
def test_unusual_modules_give_the_same_bits(build):
    policy = build()
    assert torch.equal(copied_output(policy), policy(OBS))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_copy_of_a_compiled_module_has_weights_of_its_own(in_place):
    net = mlp(3, 2)
    expected = net(OBS)
    if in_place:
        net.compile(backend="eager")
    else:
        net.forward = torch.compile(net.forward, backend="eager")
    payload = snapshot(Agent.of(net))
    nn.init.zeros_(net[0].weight)
    with opened(payload) as agent:
        assert torch.equal(agent.policy(OBS), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool, torch.int64])
@pytest.mark.parametrize(
    "view", [lambda t: t[3, 4], lambda t: t[:2, :3].T, lambda t: t[:0], lambda t: t[0, :2].expand(3, 2)]
)
def test_a_view_does_not_bring_its_storage(dtype, view):
    tensor = view(torch.arange(10**6).reshape(1000, 1000).to(dtype))
    assert len(snapshot(Agent.of(lambda obs: tensor))) < 5000
    assert torch.equal(copied_output(lambda obs: tensor), tensor)


class Config:
    gain = 1.0


class OwnLayer(nn.TransformerEncoderLayer):
    pass


def test_a_class_attribute_and_the_default_float_type_travel(monkeypatch):
    monkeypatch.setattr(Config, "gain", 5.0)
    torch.set_default_dtype(torch.float64)
    try:
        payload = snapshot(Agent.of(lambda obs: torch.ones(1) * Config.gain))
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.undo()
    with opened(payload) as agent:
        output = agent.policy(OBS)
    assert (output.item(), output.dtype, Config.gain) == (5, torch.float64, 1)


def test_a_subclass_of_a_torch_layer_keeps_what_its_base_reads():
    policy = OwnLayer(3, 1, 4).eval()
    assert torch.equal(copied_output(policy), policy(OBS))


@pytest.mark.parametrize("keep", [lambda name: name, lambda name: {"device": name}])
def test_the_name_of_a_gpu_follows_the_weights_to_another_ranks_own(keep, monkeypatch):
    policy = nn.Linear(1, 1)
    policy.home, policy.label = keep("cuda:0"), "cuda:0 is busy"
    payload = snapshot(Agent.of(policy))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    with opened(payload) as agent:
        assert (agent.policy.home, agent.policy.label) == (keep("cuda:3"), "cuda:0 is busy")
