"""How each kind of policy is called, and what it is given."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv
from tensordict import TensorDict
from torch import nn

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Corridor, Echo, Opaque, Spaces, Spy, TensorCorridor, mlp, plain_loop, records, sync, zeros


class Samples(nn.Module):
    def forward(self, obs):
        return torch.randn_like(obs)


class ManiSkillAgent(Samples):
    def get_action(self, x, deterministic=False):
        return nn.functional.linear(x, torch.eye(1)) if deterministic else self(x)

    def get_action_and_value(self, x, deterministic=False):
        raise AssertionError


class Greedy(Samples):
    def get_actions(self, obs, greedy=False):
        return (obs,) if greedy else (self(obs),)


class SwitchedForward(nn.Module):
    def forward(self, obs, deterministic=False):
        return obs if deterministic else torch.randn_like(obs)


class Unannotated(nn.Module):
    def get_action(self, batch, deterministic=False):
        return batch.set("action", batch.get("obs") + (not deterministic) * torch.randn(1))


class TakesTensorDict(nn.Module):
    def forward(self, batch: TensorDict):
        return batch.set("action", batch["obs"])


@pytest.mark.parametrize(
    "policy",
    [
        ManiSkillAgent(),
        Greedy(),
        Greedy().get_actions,
        SwitchedForward(),
        Unannotated(),
        SimpleNamespace(module=Unannotated()),
        TakesTensorDict(),
        lambda obs, explore=True: obs + explore * torch.randn(1),
        torch.jit.script(nn.Sequential(nn.Dropout())),
    ],
)
def test_the_deterministic_call_is_found(policy):
    assert evaluate(policy, Echo).returns.tolist() == [1] * 32


def test_deterministic_false_is_passed_on():
    assert evaluate(SwitchedForward(), Echo, deterministic=False).metrics["std_reward"] > 0.5


class TwoWays(nn.Module):
    def act(self, obs, deterministic=False): ...

    def predict(self, obs, deterministic=False): ...


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (TwoWays(), "several methods.*'act' or 'predict'"),
        (nn.ModuleDict({"actor": nn.Identity()}), "has no `forward`.*'actor'"),
        (lambda obs, goal: obs, "needs an argument 'goal'"),
        (Samples, "is the class Samples"),
        ("actor", "must be a module or a function"),
    ],
)
def test_a_call_that_cannot_be_told_is_refused(policy, message):
    with pytest.raises(EvalError, match=message):
        evaluate(policy, Echo)


def groups(observations):
    """Each row's leaves hold 1 to 5, so that their order shows."""
    ones = torch.ones(len(observations), 1)
    return {
        "robot": {"qvel": 4 * ones, "qpos": torch.cat([2 * ones, 3 * ones], 1)[:, None]},
        "goal": ones,
        "secret": 5 * ones,
    }


class EmbodiChainPolicy(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes, spy=Spy())

    @property
    def seen(self):
        return self.spy.seen

    def get_action(self, tensordict: TensorDict, deterministic: bool = False):
        assert deterministic
        self.spy({key: value[0].tolist() for key, value in tensordict.items()})
        return tensordict.set("action", zeros(tensordict))


@pytest.mark.parametrize("shape", [groups, lambda obs: TensorDict(groups(obs), [len(obs)])])
@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, {"obs": [-1, -2, -3, -4, -5]}),
        ({"actor_obs_groups": ["robot.qvel", "goal"]}, {"obs": [-4, -1]}),
        (
            {"actor_obs_groups": ["robot"], "critic_obs_groups": ["secret", "goal"], "uses_separate_critic_obs": True},
            {"obs": [-2, -3, -4], "critic_obs": [5, 1]},
        ),
    ],
)
def test_embodichains_call_gets_flat_groups_and_only_the_actors_are_normalized(shape, attributes, expected):
    policy = EmbodiChainPolicy(**attributes)
    assert evaluate(policy, TensorCorridor(shape=shape), normalizer=torch.neg).metrics["avg_length"] == 3
    assert policy.seen[-1] == expected


def test_embodichains_groups_are_read_through_module():
    policy = EmbodiChainPolicy(module=SimpleNamespace(actor_obs_groups=["secret"]))
    evaluate(policy, TensorCorridor(shape=groups))
    assert policy.seen[-1] == {"obs": [5]}


def test_a_missing_group_is_refused():
    with pytest.raises(EvalError, match=r"group 'arm'.*robot.qvel: 1"):
        evaluate(EmbodiChainPolicy(actor_obs_groups=["arm"]), TensorCorridor(shape=groups))


def test_a_flat_policy_gets_the_actors_group_alone():
    env = TensorCorridor(shape=lambda obs: {"policy": obs, "critic": obs.repeat(1, 9)})
    assert evaluate(mlp(2, 2), env).metrics["avg_length"] == 3


def test_an_observation_that_does_not_fit_is_refused_with_every_size():
    space = spaces.Dict(arm=spaces.Box(0, 1, (24,)), goal=spaces.Box(0, 1, (2, 4)))
    with pytest.raises(EvalError, match=r"32 values \(arm: 24, goal: 8\)\. The layer that failed takes 24"):
        evaluate(mlp(24, 2), partial(Spaces, observation_space=space))


@pytest.mark.parametrize("form", [lambda make: make, lambda make: Opaque(sync(make, 4))])
def test_nested_observations_arrive_unflattened_in_the_policys_float_type(form):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8), pair=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(5)])
    )
    seen = []

    class Looks(nn.Linear):
        def forward(self, obs):
            seen.append([(leaf.dtype, tuple(leaf.shape)) for leaf in (obs["image"], *obs["pair"])])
            return super().forward(obs["pair"][0])

    evaluate(Looks(2, 2).double(), form(partial(Spaces, observation_space=space)), num_episodes=4)
    assert seen[-1] == [(torch.uint8, (4, 8, 8, 3)), (torch.float64, (4, 2)), (torch.int64, (4,))]


def test_a_plain_function_gets_float32_and_may_write_to_it():
    class Doubles(Echo):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0].astype(np.float64), {}

    def policy(obs):
        assert obs.dtype == torch.float32
        return obs.mul_(2)

    assert evaluate(policy, partial(Doubles, length=3)).metrics["avg_reward"] == 6


class Counts(nn.Module):
    """Acts 1, 2, 3 and so on through an episode."""

    def forward(self, obs, state=None):
        state = obs + (0 if state is None else state)
        return state, state


class Uneven(Echo):
    def reset(self, *, seed=None, options=None):
        self.length = 2 + (seed or 0) % 3
        return super().reset(seed=seed)


@pytest.mark.parametrize("env", [Uneven, Opaque(sync(Uneven))])
def test_recurrent_state_is_per_row_and_blank_at_each_start(env):
    assert evaluate(Counts(), env, num_episodes=7, num_envs=2, seed=0).returns.tolist() == [3, 6, 10, 3, 6, 10, 3]


def test_episode_start_is_given_where_it_is_asked_for():
    def policy(obs, state, episode_start):
        return obs * episode_start[:, None], 0

    assert evaluate(policy, Uneven, num_episodes=5, num_envs=2).returns.tolist() == [1] * 5


@pytest.mark.parametrize("hidden", [None, torch.ones(32, 4)])
def test_state_kept_on_the_policy_is_refused_and_trainings_survives(hidden):
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head, self.hidden = nn.GRUCell(2, 4), nn.Linear(4, 2), hidden

        def forward(self, obs):
            self.hidden = self.cell(obs, self.hidden)
            return self.head(self.hidden).argmax(1)

    policy = Keeps()
    with pytest.raises(EvalError, match=r"keeps state between calls in `policy.hidden`.*policy\(obs, state\)"):
        evaluate(policy, Corridor)
    assert policy.hidden is hidden


def test_state_that_is_returned_but_not_taken_back_is_refused():
    cell, head = nn.GRUCell(2, 4), nn.Linear(4, 2)

    def policy(obs, recurrent=None):
        recurrent = cell(obs, recurrent)
        return head(recurrent), recurrent

    with pytest.raises(EvalError, match="recurrent state"):
        evaluate(policy, Corridor)


class Masked(Corridor):
    """Only the action `t % 2` is legal."""

    def __init__(self, in_info):
        super().__init__((2, 5))
        self.in_info = in_info
        if not in_info:
            self.action_masks = self.mask

    def mask(self):
        return np.eye(2, dtype=np.int8)[self.t % 2]

    def with_mask(self, result):
        return *result[:-1], {"action_mask": self.mask()} if self.in_info else {}

    def reset(self, *, seed=None, options=None):
        return self.with_mask(super().reset(seed=seed))

    def step(self, action):
        legal = self.mask()[action]
        observation, _, *rest = self.with_mask(super().step(action))
        return observation, float(legal), *rest


@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        lambda make: make,
        lambda make: Opaque(sync(make, mode=gym.vector.AutoresetMode.SAME_STEP)),
        lambda make: partial(AsyncVectorEnv, [make] * 2),
    ],
)
def test_a_masked_policy_is_given_the_mask(form, in_info):
    def policy(obs, action_mask):
        return torch.zeros(len(obs), 2).masked_fill(~action_mask, -torch.inf)

    result = evaluate(policy, form(partial(Masked, in_info)), num_episodes=5, num_envs=2)
    assert result.returns.tolist() == [2, 5, 2, 5, 2]


def test_a_policy_that_needs_a_mask_is_refused_on_an_env_without_one():
    with pytest.raises(EvalError, match="needs 'action_mask'"):
        evaluate(lambda obs, action_mask: obs, Corridor)


def hooks_itself(net):
    def policy(obs):
        with net[0].register_forward_hook(lambda _, given, output: output + 1):
            return net(obs)

    return policy


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: nn.Sequential(nn.Identity(), nn.Tanh(), net, nn.ReLU(), nn.Linear(1, 1, bias=False)),
        lambda net: nn.utils.parametrizations.weight_norm(net[2]) and net,
        lambda net: net[1].register_forward_hook(lambda _, given, output: output * 2) and net,
        hooks_itself,
    ],
)
def test_the_shortcut_through_a_sequential_changes_no_bit_and_leaves_no_trace(wrap):
    policy = wrap(net := mlp(3, 1))
    expected = plain_loop(partial(gym.make, "Pendulum-v1"), lambda obs: policy(torch.tensor(obs)[None])[0].numpy(), 1)
    assert records(evaluate(policy, "Pendulum-v1", num_episodes=1)) == expected
    assert "forward" not in vars(net)


@pytest.mark.parametrize("phase", [0, 1, 3])
def test_an_action_that_is_held_over_steps_is_refused_as_memory(phase):
    class Repeats(nn.Module):
        t, held = phase, torch.ones(32, 1)

        def forward(self, obs):
            self.held = obs if self.t % 4 == 0 else self.held
            self.t += 1
            return self.held

    with pytest.raises(EvalError, match="depends on its earlier calls"):
        evaluate(Repeats(), Echo)


def test_neither_a_float64_scalar_nor_an_unrelated_switch_misleads():
    class Sac(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_alpha, self.net = nn.Parameter(torch.tensor(np.log(0.1))), mlp(2, 2)

        def forward(self, obs):
            return self.net(obs)

        def collect(self, steps, deterministic=False):
            pytest.fail("it would have stepped training's env")

    assert evaluate(Sac(), Corridor).metrics["avg_length"] == 3


def test_the_hint_for_an_agent_without_forward_is_the_whole_path_to_its_actor():
    agent = nn.ModuleDict({"agent": nn.ModuleDict({"critic": mlp(1, 1), "actor_mean": mlp(1, 1)})})
    with pytest.raises(EvalError, match=r"add 'agent\.actor_mean' to its path"):
        evaluate(agent, Echo)
