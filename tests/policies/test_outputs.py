"""What a policy returns becomes the right action, or is refused with the line to write."""

import math
import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import distributions as D
from torch import tensor

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import Echo, Spaces, mlp, records

BOX, THREE = spaces.Box(-9, 9, (2,)), spaces.Discrete(3)
MEAN, LOGITS, VALUE = tensor([[0.5, 2.0]] * 4), tensor([[0.0, -math.inf, 3.0]] * 4), torch.zeros(4, 1)
FIRST = tensor([[1.0, 0.0]] * 4)
TANH = [math.tanh(0.5), math.tanh(2.0)]


class Squashed(D.MultivariateNormal):
    """As in Lightning Bolts' SAC. The `mode` that it inherits is the mean before squashing."""

    def rsample(self, sample_shape=()):
        return 2 * super().rsample(sample_shape).tanh()


class SaysItsMode(D.Normal):
    @property
    def mode(self):
        return self.loc + 1


def played(space, output, **settings):
    actions = []
    evaluate(lambda obs: output(), lambda: Spaces(space, played=actions), num_episodes=4, **settings)
    return actions[0]


def squashed():
    return D.TransformedDistribution(D.Independent(D.Normal(MEAN, 1), 1), [D.TanhTransform(), D.AffineTransform(0, 2)])


@pytest.mark.parametrize(
    ("space", "output", "expected"),
    [
        (BOX, lambda: MEAN, [0.5, 2]),
        (BOX, lambda: MEAN.double().numpy(), [0.5, 2]),
        (BOX, lambda: MEAN.bfloat16(), [0.5, 2]),
        (BOX, lambda: (MEAN, None), [0.5, 2]),
        (BOX, lambda: D.Normal(MEAN, 1), [0.5, 2]),
        (BOX, lambda: (D.Normal(MEAN, 1), VALUE), [0.5, 2]),
        (BOX, lambda: (normal := D.Normal(MEAN, 1), normal.sample()), [0.5, 2]),
        (spaces.Box(-9, 9, (1,)), lambda: (D.Normal(MEAN[:, :1], 1), VALUE), [0.5]),
        (BOX, lambda: SaysItsMode(MEAN, 1), [1.5, 3]),
        (BOX, lambda: D.Beta(MEAN * 0 + 4, 2), [0.75, 0.75]),
        (BOX, squashed, [2 * each for each in TANH]),
        (BOX, lambda: Squashed(MEAN, torch.eye(2)), [2 * each for each in TANH]),
        (BOX, lambda: TensorDict(action=MEAN, value=VALUE, batch_size=[4]), [0.5, 2]),
        (BOX, lambda: {"action": torch.randn(4, 2), "mean_action": MEAN}, [0.5, 2]),
        (spaces.Box(-9, 9, (1,)), lambda: MEAN[:, 0], [0.5]),
        (THREE, lambda: [1] * 4, 1),
        (THREE, lambda: tensor([[1]] * 4), 1),
        (THREE, lambda: torch.ones(4), 1),
        (THREE, lambda: LOGITS, 2),
        (THREE, lambda: (LOGITS, VALUE), 2),
        (THREE, lambda: (VALUE[:, 0], LOGITS), 2),
        (THREE, lambda: D.OneHotCategorical(logits=LOGITS), 2),
        (THREE, lambda: (D.Categorical(logits=LOGITS), torch.randint(3, (4,))), 2),
        (spaces.Discrete(3, start=-5), lambda: LOGITS, -3),
        (spaces.Discrete(3, start=-5), lambda: D.Categorical(logits=LOGITS), -3),
        (spaces.Discrete(3, start=-5), lambda: tensor([-4] * 4), -4),
        (spaces.MultiDiscrete([3, 2]), lambda: tensor([[2, 1]] * 4), [2, 1]),
        (spaces.MultiDiscrete([3, 2], start=[1, 1]), lambda: torch.cat([LOGITS, FIRST], 1), [3, 1]),
        (spaces.MultiDiscrete([3, 2]), lambda: (torch.cat([LOGITS, FIRST], 1), VALUE), [2, 0]),
        (spaces.MultiDiscrete([3, 2]), lambda: (LOGITS, FIRST), [2, 0]),
        (spaces.MultiDiscrete([3, 2]), lambda: ([D.Categorical(logits=LOGITS), D.Categorical(FIRST)], VALUE), [2, 0]),
        (spaces.MultiDiscrete([3, 3]), lambda: torch.stack([LOGITS, LOGITS.flip(1)], 1), [2, 0]),
        (spaces.MultiDiscrete([3, 3]), lambda: D.Categorical(logits=torch.stack([LOGITS, LOGITS.flip(1)], 1)), [2, 0]),
        (spaces.MultiBinary(2), lambda: MEAN > 1, [0, 1]),
        (spaces.MultiBinary(2), lambda: D.Bernoulli(logits=MEAN - 0.5), [0, 1]),
    ],
)
def test_an_output_is_read_as_its_action(space, output, expected):
    assert np.asarray(played(space, output)).tolist() == pytest.approx(expected)


def test_dict_and_tuple_spaces_are_read_part_by_part():
    action = played(spaces.Dict(move=BOX, tool=THREE), lambda: {"move": D.Normal(MEAN, 1), "tool": LOGITS})
    assert (action["move"].tolist(), action["tool"]) == ([0.5, 2], 2)
    move, tool = played(spaces.Tuple([BOX, THREE]), lambda: (MEAN, LOGITS))
    assert (move.tolist(), tool) == ([0.5, 2], 2)


@pytest.mark.parametrize(
    ("space", "output", "message"),
    [
        (BOX, lambda: (MEAN, MEAN), r"tuple of shapes \(4, 2\), \(4, 2\).*Write a method"),
        (BOX, lambda: (MEAN.tanh(), D.Normal(MEAN, 1)), "neither its mode nor its sample"),
        (BOX, lambda: (normal := D.Normal(MEAN, 1), normal.rsample().tanh()), "neither its mode nor its sample"),
        (BOX, lambda: (MEAN, VALUE), "cannot tell which is the action"),
        (THREE, lambda: (LOGITS, LOGITS), "cannot tell which is the action"),
        (BOX, lambda: LOGITS, r"returned shape \(4, 3\).* needs shape \(4, 2\)"),
        (BOX, lambda: MEAN[0], r"returned shape \(2,\)"),
        (THREE, lambda: MEAN, r"needs shape \(4,\), or \(4, 3\) for scores"),
        (THREE, lambda: tensor([3] * 4), "gave 3, which is not an action"),
        (THREE, lambda: MEAN[:, 0], "gave 0.5, which is not an action"),
        (spaces.MultiBinary(2), lambda: MEAN, "a probability with 0.5, or a logit with 0"),
        (BOX, lambda: {"mu": MEAN}, "none is 'action'"),
        (BOX, lambda: None, "returned a NoneType"),
        (
            BOX,
            lambda: D.MixtureSameFamily(D.Categorical(torch.ones(4, 2, 3)), D.Normal(torch.ones(4, 2, 3), 1)),
            "`mode`",
        ),
        (BOX, lambda: MEAN + torch.randn(4, 2) / 10, "samples its actions"),
        (BOX, lambda: D.Normal(MEAN + torch.randn(4, 2) / 10, 1), "samples its actions"),
        (THREE, lambda: D.Categorical(logits=LOGITS * 0.1).sample(), "samples its actions"),
        (
            THREE,
            lambda: np.random.default_rng().integers(3, size=(4, 3)) + np.random.default_rng().random(),
            "different actions",
        ),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(space, output, message):
    with pytest.raises(EvalError, match=message):
        played(space, output)


def test_a_policy_that_seldom_explores_is_caught():
    with pytest.raises(EvalError, match="samples its actions"):
        evaluate(lambda obs: obs * (random.random() < 0.99), lambda: Echo(length=1000), num_episodes=1)


def test_a_draw_that_changes_nothing_is_not_sampling():
    assert evaluate(lambda obs: obs * (random.random() >= 0), Echo).metrics["avg_reward"] == 1


def test_a_policy_that_begins_to_sample_later_is_caught():
    noise = torch.zeros(1)
    with Evaluator(Echo) as evaluator:
        evaluator.evaluate(lambda obs: obs + noise * torch.randn_like(obs))
        noise += 1
        with pytest.raises(EvalError, match="samples its actions"):
            evaluator.evaluate(lambda obs: obs + noise * torch.randn_like(obs))


@pytest.mark.parametrize("policy", [lambda obs: D.Normal(obs, 1), lambda obs: obs + torch.randn_like(obs)])
def test_sampling_repeats_exactly(policy):
    first, second = (evaluate(policy, Echo, deterministic=False, num_episodes=400) for _ in range(2))
    assert records(first) == records(second)
    assert len(set(first.returns)) == 400
    assert (first.metrics["avg_reward"], first.metrics["std_reward"]) == pytest.approx((1, 1), abs=0.15)


def test_scores_are_not_sampled_from_since_they_may_be_q_values():
    with pytest.raises(EvalError, match=r"returns the distribution that training samples from"):
        played(THREE, lambda: LOGITS, deterministic=False)


def test_an_exported_policy_is_scored():
    policy = mlp(4, 2)
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(policy, (torch.zeros(2, 4),), dynamic_shapes=(rows,)).module()
    assert evaluate(exported, "CartPole-v1").episodes == evaluate(policy, "CartPole-v1").episodes


def test_an_ensemble_whose_base_is_on_the_meta_device_is_scored():
    members = [torch.nn.Linear(4, 2) for _ in range(3)]
    state, base = torch.func.stack_module_state(members), torch.nn.Linear(4, 2, device="meta")

    def stacked(obs):
        return torch.vmap(lambda *each: torch.func.functional_call(base, each, (obs,)))(*state).mean(0)

    def one_by_one(obs):
        return sum(member(obs) for member in members)

    assert evaluate(stacked, "CartPole-v1").episodes == evaluate(one_by_one, "CartPole-v1").episodes


def test_an_agent_that_explores_only_while_its_training_flag_is_on_is_scored_without():
    class Explorer:
        def __init__(self):
            self.training = True

        def __call__(self, obs):
            return obs + torch.randn_like(obs) if self.training else 3 * obs

    assert (evaluate(agent := Explorer(), Echo).metrics["avg_reward"], agent.training) == (3, True)
