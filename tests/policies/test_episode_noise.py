"""A sampling policy's episode follows from its seed alone, whatever shares its batch."""

import random
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from torch import distributions as D
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from rl_eval_callback.actor import Step
from rl_eval_callback.policies.noise.serving import EpisodeNoise, Layout, replaced
from tests.fakes import SEED, Corridor, Echo, sync

LENGTHS = (3, 9, 1, 5, 12)


class Pays(Corridor):
    """Uneven episodes, each of which earns the sum of its actions."""

    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self):
        super().__init__(LENGTHS)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


def returns(policy, env=Pays, **settings):
    return evaluate(policy, env, **{"deterministic": False, "num_episodes": 10, **settings}).returns.tolist()


def of(make, method="sample"):
    return lambda ones: getattr(make(ones), method)()


def weights(ones):
    return ones * torch.tensor([1.0, 0, 3])


DRAWS = {
    "randn": (lambda ones: torch.randn(len(ones), 1), stats.norm()),
    "randn_like": (lambda ones: torch.randn_like(ones), stats.norm()),
    "randn with generator=None": (lambda ones: torch.randn(ones.shape, generator=None, dtype=ones.dtype), stats.norm()),
    "rand_like": (lambda ones: torch.rand_like(ones), stats.uniform()),
    "normal with a size": (lambda ones: torch.normal(1.0, 2.0, ones.shape), stats.norm(1, 2)),
    "rows on the second axis": (lambda ones: torch.randn(4, len(ones), 1).sum(0), stats.norm(0, 2)),
    "several for each row": (lambda ones: torch.randn(len(ones) * 4).view(-1, 4).sum(1, True), stats.norm(0, 2)),
    "Normal": (of(lambda ones: D.Normal(ones, 2)), stats.norm(1, 2)),
    "Normal.rsample": (of(lambda ones: D.Normal(ones, 2), "rsample"), stats.norm(1, 2)),
    "MultivariateNormal": (of(lambda ones: D.MultivariateNormal(ones, 4 * torch.eye(1))), stats.norm(1, 2)),
    "Uniform": (of(lambda ones: D.Uniform(ones, 3)), stats.uniform(1, 2)),
    "Laplace": (of(lambda ones: D.Laplace(ones, 2)), stats.laplace(1, 2)),
    "Cauchy": (of(lambda ones: D.Cauchy(ones, 2)), stats.cauchy(1, 2)),
    "Exponential": (of(lambda ones: D.Exponential(2 * ones)), stats.expon(0, 0.5)),
    "Gumbel": (of(lambda ones: D.Gumbel(ones, 2)), stats.gumbel_r(1, 2)),
    "Beta": (of(lambda ones: D.Beta(2 * ones, 5)), stats.beta(2, 5)),
    "Gamma": (of(lambda ones: D.Gamma(3 * ones, 2)), stats.gamma(3, 0, 0.5)),
    "StudentT": (of(lambda ones: D.StudentT(4 * ones)), stats.t(4)),
    "Bernoulli": (of(lambda ones: D.Bernoulli(0.3 * ones)), stats.bernoulli(0.3)),
    "Poisson": (of(lambda ones: D.Poisson(3 * ones)), stats.poisson(3)),
    "Binomial": (of(lambda ones: D.Binomial(5, 0.3 * ones)), stats.binom(5, 0.3)),
    "Geometric": (of(lambda ones: D.Geometric(0.3 * ones)), stats.geom(0.3, -1)),
    "Categorical": (lambda ones: D.Categorical(weights(ones)).sample()[:, None] / 2, stats.bernoulli(0.75)),
    "without replacement": (lambda ones: weights(ones).multinomial(2)[:, 1:] / 2, stats.bernoulli(0.25)),
    "gumbel_softmax": (
        lambda ones: nn.functional.gumbel_softmax(weights(ones).log(), hard=True)[:, 2:].round(),
        stats.bernoulli(0.75),
    ),
    "randint": (lambda ones: torch.randint(2, 7, ones.shape).float(), stats.randint(2, 7)),
    "randint_like": (lambda ones: torch.randint_like(ones, high=4), stats.randint(0, 4)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_kind_of_draw_has_its_distribution_and_gives_the_same_episodes_in_any_batch(name):
    draw, expected = DRAWS[name]

    def policy(obs):
        return draw(torch.ones(len(obs), 1))

    assert returns(policy, num_envs=3) == pytest.approx(returns(policy, num_envs=7), rel=1e-5)
    values = np.array(returns(policy, Echo, num_episodes=3000, num_envs=100))
    points = np.unique(values)
    gap = np.abs(np.searchsorted(np.sort(values), points, "right") / len(values) - expected.cdf(points)).max()
    assert gap < 1.95 / np.sqrt(len(values))  # Kolmogorov's bound at 0.1%.


def test_draws_are_independent_between_episodes_steps_draws_and_elements():
    seeds, times = np.divmod(np.arange(200 * 100), 100)
    noise = EpisodeNoise([Layout((1, 3), 0)])
    with replaced, noise:
        noise.begin_call(Step(None, None, None, times, None, seed=SEED + seeds))
        values = torch.stack([torch.randn(len(seeds), 3) for _ in range(2)]).view(2, 200, 100, 3).double().numpy()
    assert len(np.unique(values)) > 0.99 * values.size
    for axis in range(4):
        ordered = np.moveaxis(values, axis, 0)
        for power in (1, 2):
            one, following = (each.ravel() ** power for each in (ordered[:-1], ordered[1:]))
            assert abs(np.corrcoef(one, following)[0, 1]) < 4 / np.sqrt(one.size)
    assert values.sum(2).std() == pytest.approx(10, rel=0.07)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, obs):
        action = torch.randn(len(obs), 1)
        for _ in range(4):
            action = action - 0.2 * self.net(torch.cat([obs, action], 1)) + 0.1 * torch.randn_like(action)
        return action


class Queues(Denoiser):
    """It plans two steps at a time, as a diffusion policy does."""

    def reset(self):
        self.queue = []

    def forward(self, obs):
        self.queue = self.queue or [super().forward(obs), super().forward(obs)]
        return self.queue.pop()


def gaussian(obs):
    return D.Normal(obs[:, :1], 1.0)


@pytest.mark.parametrize("make", [Denoiser, Queues, lambda: gaussian], ids=["denoiser", "memory", "distribution"])
def test_the_episodes_are_the_same_for_any_rows_envs_and_workers(make):
    policy = make()
    expected = returns(policy)
    assert len(set(expected)) == 10
    assert returns(policy, num_workers=2) == expected
    assert returns(policy, num_workers=2, policy_in_workers=False) == expected
    assert returns(policy, seed=SEED + 5, num_episodes=5) == pytest.approx(expected[5:], abs=1e-4)
    for settings in ({"num_envs": 1}, {"num_envs": 4}, {"env": Pays()}, {"env": sync(Pays, 3)}):
        assert returns(policy, **settings) == pytest.approx(expected, abs=1e-4)


def test_one_observation_at_a_time_gets_the_same_noise():
    assert returns(lambda obs: torch.randn(1), batched=False, num_envs=3) == returns(lambda obs: gaussian(0 * obs))


def late(draw):
    return lambda obs: torch.randn(len(obs), 1) + (draw(len(obs)) if (obs[:, 0] == 10).any() else 0)


IN_ROUNDS = {
    "no row axis": lambda obs: obs[:, :1] * torch.randn(1),
    "NumPy": lambda obs: np.random.randn(len(obs), 1),
    "rows that take turns": lambda obs: torch.randn(2 * len(obs)).view(2, -1, 1).sum(0),
    "dropout": lambda obs: nn.functional.dropout(obs[:, 1:], training=True),
    "late, without a row axis": late(lambda rows: torch.randn(())),
    "late, from NumPy": late(lambda rows: np.random.rand()),
    "late, from Python": late(lambda rows: random.random()),
}


@pytest.mark.parametrize("name", IN_ROUNDS)
def test_any_other_policy_is_played_in_rounds_as_a_plain_loop_over_each_round_would(name):
    policy, expected = IN_ROUNDS[name], []
    for first in (0, 16):
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(SEED + first)
        lengths = torch.tensor([LENGTHS[(first + row) % 5] for row in range(16)])
        steps = (torch.stack([lengths.clamp(max=time), lengths], 1).float() for time in range(12))
        expected += sum(torch.as_tensor(policy(obs))[:, 0].double() * (obs[:, 0] < lengths) for obs in steps).tolist()
    assert returns(policy, num_episodes=32, skip_checks="row_mixing") == pytest.approx(expected, abs=1e-5)


def test_workers_agree_on_the_kind_of_noise_also_when_only_one_meets_the_late_draw_or_the_policy_changes():
    policies = [IN_ROUNDS["late, from NumPy"], gaussian, IN_ROUNDS["NumPy"], gaussian]
    settings = {"num_episodes": 6, "num_envs": 4, "skip_checks": "row_mixing"}
    with Evaluator(Pays, deterministic=False, num_workers=2, **settings) as evaluator:
        for policy in policies:
            assert evaluator.evaluate(policy).returns.tolist() == returns(policy, **settings)


def test_an_env_that_draws_globally_late_in_an_episode_does_not_cost_the_policy_its_own_noise():
    class DrawsLate(Pays):
        def step(self, action):
            result = super().step(action)
            if result[0][0] == 10:
                np.random.rand()
            return result

    assert returns(gaussian, DrawsLate) == returns(gaussian)


def test_torch_is_itself_for_the_env_for_other_threads_and_afterwards():
    before, drawn = (torch.randn, torch.Tensor.normal_, set(vars(torch.Tensor))), []

    def draw():
        generator = torch.Generator().manual_seed(1)
        drawn.append(torch.randn(1, generator=generator).item())
        with torch.random.fork_rng():
            torch.manual_seed(1)
            drawn.append(torch.randn(1).item())

    class Draws(Pays):
        def step(self, action):
            draw()
            return super().step(action)

    def policy(obs):
        (thread := threading.Thread(target=draw)).start()
        thread.join()
        return torch.randn(len(obs), 1)

    assert returns(policy, Draws) == returns(lambda obs: gaussian(0 * obs))
    assert len(set(drawn)) == 1
    assert before == (torch.randn, torch.Tensor.normal_, set(vars(torch.Tensor)))


def test_probabilities_that_torch_refuses_are_still_refused():
    with pytest.raises(EvalError, match="invalid multinomial distribution"):
        returns(lambda obs: torch.multinomial(2 - obs[:, :1].expand(-1, 2), 1).float())
