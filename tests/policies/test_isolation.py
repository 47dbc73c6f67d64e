"""The policy plays in eval mode, and nothing shows afterwards that it did."""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import SEED, Corridor, Echo, TensorCorridor, mlp, records, zeros


class Raises(Echo):
    def step(self, action):
        raise ValueError("broken")


def test_each_submodules_mode_is_as_before_also_after_an_error():
    policy = nn.Sequential(nn.BatchNorm1d(1).eval(), nn.Dropout(), nn.BatchNorm1d(1))
    with pytest.raises(EvalError, match="broken"):
        evaluate(policy, Raises)
    assert [module.training for module in policy.modules()] == [True, False, True, True]
    assert policy[2].num_batches_tracked == 0
    assert torch.is_grad_enabled()


GLOBAL_NET = nn.Dropout(0.9)


class Agent:
    def __init__(self, net):
        self.parts = {"net": net}

    def act(self, obs):
        return self.parts["net"](obs)


@pytest.mark.parametrize(
    "hide",
    [
        lambda net: lambda obs: net(obs),
        lambda net: Agent(net).act,
        lambda net: partial(lambda n, obs: n(obs), net),
        lambda _: lambda obs: GLOBAL_NET(obs),
    ],
)
def test_a_closure_over_a_module_is_scored_in_eval_mode(hide):
    assert evaluate(hide(GLOBAL_NET), Echo).returns.tolist() == [1] * 32
    assert GLOBAL_NET.training


def test_an_env_that_calls_the_real_module_finds_it_in_eval_mode():
    class SelfPlay(Echo):
        def step(self, action):
            return super().step(GLOBAL_NET(torch.as_tensor(action)).numpy())

    assert evaluate(GLOBAL_NET, SelfPlay).returns.tolist() == [1] * 32
    assert GLOBAL_NET.training


def test_an_override_of_train_runs_and_is_undone():
    class Noisy(nn.Linear):
        bonus = 100

        def train(self, mode=True):
            self.bonus = 100 * mode
            self.weight.requires_grad_(False)
            return super().train(mode)

        def forward(self, obs):
            return obs + self.bonus

    policy = Noisy(1, 1)
    assert evaluate(policy, Echo).metrics["avg_reward"] == 1
    assert (policy.bonus, policy.training, policy.weight.requires_grad) == (100, True, True)


class Reseeds(Corridor):
    def reset(self, *, seed=None, options=None):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize("env", [Reseeds, Raises])
def test_the_generators_are_as_before(env):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        np.random.normal()  # Leaves half a pair cached.
        between()
        return random.random(), np.random.normal(), torch.rand(1).item()

    def run():
        try:
            evaluate(lambda obs: obs, env)
        except EvalError:
            assert env is Raises

    assert draws(run) == draws(lambda: None)


def test_a_policys_own_generator_is_seeded_and_put_back():
    generator = np.random.default_rng(0)

    def policy(obs):
        return generator.normal(size=obs.shape)

    first, second = (evaluate(policy, Echo, deterministic=False) for _ in range(2))
    assert records(first) == records(second)
    assert generator.normal() == np.random.default_rng(0).normal()


def test_what_the_policy_writes_on_itself_is_put_back():
    class Scribbles(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0.0))
            self.steps, self.last = 0, torch.zeros(7)

        def forward(self, obs):
            self.calls += 1
            self.steps += 1
            self.last = self.new = obs
            return obs

    policy = Scribbles()
    evaluate(policy, Echo)
    assert (policy.calls, policy.steps, policy.last.shape, hasattr(policy, "new")) == (0, 0, (7,), False)


def test_a_pending_backward_pass_survives():
    policy = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    loss = policy(torch.randn(4, 1)).square().sum()
    evaluate(policy, Echo)
    loss.backward()
    assert policy[0].weight.grad is not None


def test_an_env_may_keep_a_tensor_and_update_it_in_place_later():
    env = TensorCorridor()
    evaluate(zeros, env)
    env.t += 1
    assert env.t.tolist() == [1] * 4


class Varies(Echo):
    def reset(self, *, seed=None, options=None):
        self.value = seed % 97 / 50
        return super().reset(seed=seed)


@pytest.mark.parametrize("rows", [32, 1100])
def test_the_thread_count_changes_no_bits_and_is_put_back(rows):
    policy, before, scores = nn.Sequential(mlp(1, 348), mlp(348, 1, width=256)), torch.get_num_threads(), []
    seen = set()
    policy.register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
    try:
        for threads in (1, 3, 4):
            torch.set_num_threads(threads)
            scores.append(evaluate(policy, Varies, num_episodes=rows, num_envs=rows).returns.tolist())
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert scores[0] == scores[1] == scores[2]
    assert seen == {1}
    values = torch.arange(SEED, SEED + rows)[:, None] % 97 / 50
    assert scores[0] == pytest.approx(policy(values)[:, 0].tolist(), abs=1e-6)


@pytest.mark.parametrize("how", ["wrapper", "in-place", "forward", "closure"])
def test_a_compiled_policy_scores_as_the_plain_one_and_is_never_compiled_for_us(how):
    net, graphs = mlp(3, 1), []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    with Evaluator("Pendulum-v1", num_episodes=2, max_episode_steps=5) as evaluator:
        expected, policy = records(evaluator.evaluate(net)), net
        if how == "in-place":
            net.compile(backend=backend)
        elif how == "forward":
            net.forward = torch.compile(net.forward, backend=backend)
        else:
            compiled = torch.compile(net, backend=backend)
            policy = compiled if how == "wrapper" else lambda obs: compiled(obs)
        assert [records(evaluator.evaluate(policy)) for _ in range(2)] == [expected] * 2
    assert not graphs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("env", [Reseeds, partial(TensorCorridor, device="cuda")])
def test_a_cuda_policy_plays_and_the_cuda_generator_is_as_before(env):
    policy, before = mlp(2, 2).cuda(), torch.cuda.get_rng_state()
    assert evaluate(policy, env).metrics["avg_reward"] == 3
    assert torch.equal(torch.cuda.get_rng_state(), before)


class Trainer:
    """The user's own, and so neither Lightning's nor an env."""

    num_envs = 4

    def __init__(self):
        self.net, self.space, self.counts = nn.Dropout(0.9), Corridor.action_space, {"steps": 0}

    def step(self): ...

    def reset(self): ...

    def act(self, obs):
        self.counts["steps"] += 1
        return self.net(obs) + 0 * self.space.sample()


@dataclass(slots=True)
class SlottedAgent:
    net: nn.Module

    def act(self, obs):
        return self.net(obs)


def test_an_agent_is_isolated_whatever_its_class_is_called_and_however_it_keeps_its_parts():
    agent = Trainer()
    before = agent.space.np_random.bit_generator.state
    for policy in (agent.act, SlottedAgent(agent.net).act):
        assert evaluate(policy, Echo).returns.tolist() == [1] * 32
    assert (agent.counts, agent.space.np_random.bit_generator.state) == ({"steps": 0}, before)
