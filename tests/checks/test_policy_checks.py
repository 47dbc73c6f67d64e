"""Each refusal of a policy names the real cause, and its advice gives the plain loop's score."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, evaluate
from tests.checks.advice import run_from, settings_from
from tests.fakes import Echo, plain_loop
from tests.remembering import EPISODES, Choices, Digits, alone, close_to, played


def refusal(policy, env=Digits, **settings):
    with pytest.raises(EvalError) as caught:
        played(policy, env, **settings)
    return str(caught.value)


def one_by_one(policy, env):
    def act(obs):
        output = torch.as_tensor(policy(torch.as_tensor(obs)))
        return output.argmax() if output.shape == (2,) else output

    return close_to(plain_loop(env, act, EPISODES))


MIXERS = {
    "softmax": (lambda obs: obs.softmax(0), Choices),
    "softmax behind an argmax": (lambda obs: obs.softmax(0).argmax(-1), Choices),
    "mean": (lambda obs: (obs - obs.mean())[..., :1], Digits),
    "norm": (lambda obs: (obs / obs.norm())[..., :1], Digits),
    "max": (lambda obs: (obs / obs.max())[..., :1], Digits),
    "min": (lambda obs: (obs - obs.min())[..., :1], Digits),
    "index": (lambda obs: obs[0:1] - obs[1:2], Digits),
    "item": (lambda obs: obs.argmax().item(), Choices),
    "branch": (lambda obs: 1 if obs[0] > 4 else 0, Choices),
    "adds an axis": (lambda obs: obs.unsqueeze(0).sum(1), Digits),
}


@pytest.mark.parametrize("rows", [2, 3, 5])
@pytest.mark.parametrize("kind", MIXERS)
def test_a_policy_for_one_observation_is_refused_and_scored_unbatched(kind, rows):
    policy, env = MIXERS[kind]
    assert "`batched=False`" in refusal(policy, env, num_envs=rows)
    assert played(policy, env, batched=False, num_envs=rows) == one_by_one(policy, env)


def test_one_row_is_refused_only_where_the_batch_axis_misleads():
    assert "`batched=False`" in refusal(*MIXERS["softmax"], num_envs=1)
    assert played(*MIXERS["mean"], num_envs=1) == one_by_one(*MIXERS["mean"])


@pytest.mark.parametrize("rows", [2, 5])
def test_a_recurrent_layer_that_takes_the_batch_for_time_is_refused(rows):
    gru = nn.GRU(2, 1)

    def policy(obs):
        return gru(obs)[0]

    assert "depends on the others in its batch" in refusal(policy, num_envs=rows)


def test_rows_that_mix_in_whole_numbers_are_refused():
    def env():
        space = gym.spaces.Box(0, 9, (2,), np.int64)
        return gym.wrappers.TransformObservation(Digits(), lambda obs: obs.astype(np.int64), space)

    assert "`batched=False`" in refusal(lambda obs: (obs - obs.float().mean())[..., :1], env)


def test_a_shift_by_the_batchs_largest_score_is_no_mixing():
    def policy(obs):
        return obs - obs.max()

    assert played(policy, Choices) == alone(lambda obs: obs.argmax(1), env=Choices)


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_an_ensemble_with_as_many_members_as_rows_is_no_mixing(rows):
    members = [nn.Linear(2, 2) for _ in range(rows if rows > 1 else 4)]

    def policy(obs):
        return torch.stack([member(obs) for member in members]).min(0).values

    assert played(policy, Choices, num_envs=rows) == alone(lambda obs: policy(obs).argmax(1), env=Choices)


def test_skipping_the_row_check_plays_the_batch_as_it_is():
    result = evaluate(lambda obs: obs / obs.sum(), Echo, num_episodes=4, skip_checks=["row_mixing"])
    assert result.metrics["avg_reward"] == 0.25


class Ragged(gym.ObservationWrapper):
    """As many nodes as the first digit says."""

    def __init__(self, kind):
        super().__init__(Digits())
        node = gym.spaces.Box(0, 9, (1,))
        self.kind = kind
        self.observation_space = {
            "graph": gym.spaces.Graph(node, None),
            "stacked": gym.spaces.Sequence(node, stack=True),
            "tuple": gym.spaces.Sequence(node),
            "dict": gym.spaces.Dict(nodes=gym.spaces.Sequence(node, stack=True)),
        }[kind]

    def observation(self, obs):
        nodes = np.full((int(obs[0]), 1), obs[1])
        forms = {"graph": gym.spaces.GraphInstance(nodes, None, None), "tuple": tuple(nodes), "dict": {"nodes": nodes}}
        return forms.get(self.kind, nodes)


@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("graph", lambda graph: graph.nodes.sum(0)),
        ("stacked", lambda nodes: nodes.sum(0)),
        ("tuple", sum),
        ("dict", lambda obs: obs["nodes"].sum(0)),
    ],
)
def test_observations_that_do_not_stack_are_refused_and_scored_unbatched(kind, policy):
    env = partial(Ragged, kind)
    assert "`batched=False`" in refusal(policy, env)
    assert played(policy, env, batched=False) == alone(lambda obs: obs.prod(1, keepdim=True))


class Squashes(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(2, 1)

    def forward(self, obs):
        return self.mean(obs)

    def get_action(self, obs):
        return self(obs).tanh()


def test_two_ways_that_differ_are_refused_and_either_can_be_named():
    policy = Squashes()
    assert "`get_action` and `forward` choose different actions" in refusal(policy)
    assert played(policy.get_action) == close_to(alone(policy.get_action))
    assert played(policy.forward) == close_to(alone(policy))
    assert played(policy, skip_checks=["two_ways_to_act"]) == close_to(alone(policy.get_action))


def test_where_two_ways_agree_at_first_the_method_is_used():
    class Clamps(Squashes):
        def get_action(self, obs):
            return self(obs).clamp(max=3)

    class Rising(Digits):
        def observe(self):
            return np.full(2, self.t, np.float32)

    policy = Clamps()
    nn.init.ones_(policy.mean.weight)
    assert played(policy, Rising) == close_to(alone(policy.get_action, env=Rising))


@pytest.mark.parametrize(
    "method",
    [
        lambda self, obs: self(obs) + torch.randn(len(obs), 1),
        lambda self, obs: self(obs) + np.random.normal(),
        lambda self, obs, epsilon: self(obs) + epsilon,
        lambda self, obs: self(obs).item() + 1,
    ],
)
def test_forward_is_used_where_the_method_samples_or_does_not_work(method):
    policy = type("Explores", (Squashes,), {"get_action": method})()
    assert played(policy) == close_to(alone(policy))


def test_a_submodule_called_act_is_no_method():
    class Activated(nn.Linear):
        def forward(self, obs):
            return self.act(super().forward(obs))

    policy = Activated(2, 1)
    policy.act = nn.Tanh()
    assert played(policy) == close_to(alone(policy))


def test_a_method_that_steps_trainings_env_is_blocked():
    class Plays(Squashes):
        def get_action(self, obs):
            self.env.reset()

    policy = Plays()
    policy.env = Digits()
    assert played(policy) == close_to(alone(policy))
    assert policy.env.resets == 0


ARGMAXES = {
    "torch": lambda net, obs: net(obs).argmax(1),
    "numpy": lambda net, obs: net(obs).numpy().argmax(1),
    "threshold": lambda net, obs: (net(obs)[:, 0] > 0).long(),
    "functional": lambda net, obs: (obs @ net.weight.T).max(1).indices,
}


@pytest.mark.parametrize("kind", ARGMAXES)
def test_nan_weights_behind_the_policys_own_choice_are_refused(kind):
    net = nn.Linear(2, 2)
    net.weight.data[0, 0] = torch.nan
    policy = partial(ARGMAXES[kind], net)
    assert "finite" in refusal(policy, Choices)
    assert played(policy, Choices, skip_checks=["finite"]) == alone(policy, env=Choices)


@pytest.mark.parametrize("weights", [np.array([[np.nan, 1], [2, 3]]), np.full((2, 2), np.nan)])
def test_nan_among_a_numpy_policys_weights_is_refused(weights):
    assert "not finite (`weights`)" in refusal(lambda obs: obs.dot(weights).argmax(1), Choices)
    assert "not finite (`weights`)" in refusal(lambda obs: (obs.numpy() @ weights).argmax(1), Choices)


def test_a_nan_that_is_unused_or_marks_an_illegal_action_is_no_fault():
    class Tabular:
        def __init__(self):
            self.losses, self.values = np.full(3, np.nan), np.tile([np.nan, 1], (10, 1))

        def __call__(self, obs):
            return np.nanargmax(self.values[obs[:, 0].astype(int)], axis=1)

    assert played(Tabular(), Choices) == alone(lambda obs: [1], env=Choices)


class Glitch(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Choices())

    def observation(self, obs):
        return obs * np.nan if self.unwrapped.t == 3 else obs


@pytest.mark.parametrize("kind", ARGMAXES)
def test_a_nan_observation_is_refused_unless_the_policy_cleans_it(kind):
    policy = partial(ARGMAXES[kind], nn.Linear(2, 2))
    assert "non-finite observation in episode 0" in refusal(policy, Glitch)

    def cleans(obs):
        return policy(obs.nan_to_num())

    assert played(cleans, Glitch) == alone(cleans, env=Glitch)


def test_an_infinite_mask_on_the_scores_is_no_fault():
    def policy(obs):
        return obs.masked_fill(obs > 8, -torch.inf).argmax(1)

    assert played(policy, Choices) == alone(policy, env=Choices)


def test_a_numpy_policy_is_given_arrays():
    def policy(obs):
        return obs.astype(np.float64).dot(np.ones((2, 1)))

    assert played(policy) == alone(lambda obs: obs.sum(1, keepdim=True))


def test_a_policy_for_a_plain_array_is_told_to_pick_from_the_dict():
    def env():
        space = gym.spaces.Dict(digits=Digits.observation_space)
        return gym.wrappers.TransformObservation(Digits(), lambda obs: {"digits": obs}, space)

    actor = nn.Linear(2, 1)
    message = refusal(actor, env)
    assert "passes on `obs['digits']`" in message
    assert "wrappers" not in message
    assert played(lambda obs: actor(obs["digits"]), env) == close_to(alone(actor))


@pytest.mark.parametrize(
    ("method", "cause"), [(lambda obs: obs["state"], "IndexError"), (lambda obs: obs[:, -1, :], "too many indices")]
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_policy_that_wants_a_dict_or_a_time_axis_is_not_told_to_fix_its_wrappers(method, cause):
    actor = nn.Linear(2, 1)
    message = refusal(lambda obs: actor(method(obs)))
    assert cause in message
    assert "wrappers" not in message


class Noisy(nn.Linear):
    def forward(self, obs):
        return nn.functional.linear(obs, self.weight + 3 * torch.randn_like(self.weight), self.bias)


def test_both_pieces_of_advice_for_a_noisy_net_work():
    class Quiet(Noisy):
        def forward(self, obs):
            return super().forward(obs) if self.training else nn.Linear.forward(self, obs)

    noisy, quiet = Noisy(2, 2), Quiet(2, 2)
    message = refusal(noisy, Choices)
    assert "`self.training` is false" in message
    assert played(quiet, Choices) == alone(lambda obs: quiet.eval()(obs).argmax(1), env=Choices)

    def with_noise(obs):
        return run_from(message, "scores", scores=noisy(obs))

    first_round_seed = 5
    ours = played(with_noise, Choices, **settings_from(message, "deterministic"), num_episodes=1, seed=first_round_seed)
    torch.manual_seed(first_round_seed)
    assert ours == plain_loop(Choices, lambda obs: with_noise(torch.as_tensor(obs)), 1, seed=first_round_seed)
