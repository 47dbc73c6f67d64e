"""Our action is held to training's own without its noise. Loops are composed from parts, and each part is left out."""

import copy
import random
import warnings
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from rl_eval_callback import EvalError
from tests.training import QuietClimber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")

BOX, CHOICES = gym.spaces.Box(-5, 5, (2,)), gym.spaces.Discrete(3)


class Scatter(gym.Env):
    """Observations that do not follow the actions. It pays the first value of each action."""

    observation_space = gym.spaces.Box(-9, 9, (4,))

    def __init__(self, space=BOX):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=4).astype("f"), {}

    def step(self, action):
        return self.np_random.normal(size=4).astype("f"), float(np.ravel(action)[0]), False, False, {}


class Loop(QuietClimber):
    """`explore(self, obs)` gives training's actions, and `act(self, obs)` the evaluation's."""

    def __init__(self, explore, act, space=BOX, rows=None, seed=0, steps=1, outputs=None):
        super().__init__()
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        outputs = outputs or (space.shape[0] if space.shape else space.n)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, outputs))
        self.net[2].weight.data *= 3
        self.spread, self.older = nn.Linear(4, outputs), copy.deepcopy(self.net)
        self.older[2].bias.data += 0.1
        self.register_buffer("scale", torch.full((outputs,), 3.0))
        self.drift, self.directions, self.generator = 0.0, torch.randn(16, outputs), np.random.default_rng(seed)
        self.env = gym.vector.SyncVectorEnv([lambda: Scatter(space)] * rows) if rows else Scatter(space)
        self.obs, self.sent = self.env.reset(seed=seed)[0], []
        self.explore, self.rule, self.rows, self.steps = explore, act, rows, steps

    def act(self, obs):
        return self.rule(self, obs)

    def training_step(self, batch, batch_idx):
        for _ in range(self.steps):
            with torch.no_grad():
                actions = self.explore(self, torch.tensor(self.obs).reshape(-1, 4))
            self.sent.append(np.array(actions))
            self.obs = self.env.step(actions if self.rows else actions[0])[0]
        return super().training_step(batch, batch_idx)


def train(module, batches=20, **settings):
    space = module.env.single_action_space if module.rows else module.env.action_space
    scorer = callback(Scatter, env_kwargs={"space": space}, policy="act", max_episode_steps=3, **settings)
    assert not any(fit(module, scorer, max_steps=batches).logger.column("eval/failed"))
    return scorer.result.metrics["avg_reward"]


def drifting(loop, mean):
    loop.drift = 0.9 * loop.drift + 0.2 * torch.randn_like(mean)
    return mean + loop.drift


def of_another(loop, obs, mean):
    return loop.older(obs) + 0.1 * torch.randn_like(mean)


REPLAYED_NOISE = {
    "none": lambda loop, obs, mean: mean,
    "sample": lambda loop, obs, mean: D.Normal(mean, 0.7).sample(),
    "rsample": lambda loop, obs, mean: D.Normal(mean, loop.spread(obs).clamp(-2, 0).exp()).rsample(),
    "multivariate": lambda loop, obs, mean: D.MultivariateNormal(mean, torch.eye(2)).sample(),
    "randn": lambda loop, obs, mean: mean + 0.9**loop.global_step * torch.randn(mean.shape),
    "in place": lambda loop, obs, mean: mean.add_(torch.randn_like(mean).mul_(0.5).clamp_(-0.6, 0.6)),
}
OTHER_NOISE = {
    "uniform": lambda loop, obs, mean: mean + torch.rand_like(mean),
    "numpy in torch": lambda loop, obs, mean: mean + torch.tensor(loop.generator.normal(0, 0.3, 2)).float(),
    "a python number": lambda loop, obs, mean: mean + random.gauss(0, 0.3),
    "through a view": lambda loop, obs, mean: (mean.data.add_(torch.rand(2)), mean)[1],
    "drifting": lambda loop, obs, mean: drifting(loop, mean),
    "gSDE": lambda loop, obs, mean: mean + 0.1 * loop.net[:2](obs) @ loop.directions,
    "dropout": lambda loop, obs, mean: loop.net[2](torch.dropout(loop.net[:2](obs), 0.2, True)),
    "an older actor": of_another,
    "memory": lambda loop, obs, mean: setattr(loop, "drift", 0.5 * loop.drift + 0.5 * mean) or loop.drift,
}
PARTS = {
    "squash": (torch.tanh, np.tanh),
    "stretch": (lambda action: 2 * action,) * 2,
    "shrink": (lambda action: action / 4,) * 2,
    "shift": (lambda action: action + 0.3,) * 2,
    "negate": (lambda action: -action,) * 2,
}


def composed(seed, noises):
    """A loop, and a function that gives the deterministic policy without any one of its parts."""
    choose = random.Random(seed)
    noise = list(noises.values())[seed % len(noises)]
    names = ["squash"] * choose.randrange(2) + choose.sample(list(PARTS)[1:], choose.randint(1, 2))
    in_torch = choose.randint(names[0] == "squash", len(names))
    clips = choose.random() < 0.5

    def explore(loop, obs):
        action = noise(loop, obs, loop.net(obs))
        for name in names[:in_torch]:
            action = PARTS[name][0](action)
        action = action.numpy()
        for name in names[in_torch:]:
            action = PARTS[name][1](action)
        return action.clip(-5, 5) if clips else action

    def without(missing):
        def act(loop, obs):
            action = loop.net(obs)
            for name in names:
                action = action if name == missing else PARTS[name][0](action)
            return action

        return Loop(explore, act, rows=rows, seed=seed)

    rows = choose.choice([None, 1, 4])
    return names, without


@pytest.mark.parametrize("seed", range(18))
def test_the_right_policy_is_scored_and_one_that_lacks_any_part_is_refused(seed):
    names, without = composed(seed, REPLAYED_NOISE)
    train(without(None), clip_actions=False)
    for name in names:
        with pytest.raises(EvalError, match=r"without its exploration noise.*loop_actions"):
            train(without(name), clip_actions=False)


@pytest.mark.parametrize("seed", range(27))
def test_noise_that_cannot_be_replayed_never_has_the_right_policy_refused(seed):
    train(composed(seed, OTHER_NOISE)[1](None), batches=45, clip_actions=False)


def in_autocast(loop, obs):
    with torch.autocast("cpu", torch.bfloat16):
        return (loop.scale * D.Normal(loop.net(obs).float(), 0.5).sample().tanh()).numpy()


@pytest.mark.parametrize(
    "explore", [in_autocast, lambda loop, obs: (loop.scale * D.Normal(loop.net(obs), 1).rsample().tanh()).numpy()]
)
def test_a_scale_in_a_buffer_is_missed_and_named(explore):
    train(Loop(explore, lambda loop, obs: loop.scale * loop.net(obs).tanh()))
    with pytest.raises(EvalError, match=r"applies tanh\(\), then mul\(3\)\."):
        train(Loop(explore, lambda loop, obs: loop.net(obs)))


@pytest.mark.parametrize("centre", ["mean", "mode"])
def test_a_betas_mean_and_its_mode_both_count(centre):
    def beta(loop, obs):
        return D.Beta(1 + (values := loop.net(obs)).exp(), 1 + (-values).exp())

    explore = lambda loop, obs: (10 * beta(loop, obs).sample() - 5).numpy()  # noqa: E731
    train(Loop(explore, lambda loop, obs: 10 * getattr(beta(loop, obs), centre) - 5))


def epsilon_greedy(loop, obs):
    greedy = loop.net(obs).argmax(-1)
    return torch.where(torch.rand(len(obs)) < 0.3, torch.randint(3, greedy.shape), greedy).numpy()


REPLAYED_CHOICES = {
    "categorical": lambda loop, obs: D.Categorical(logits=loop.net(obs)).sample().numpy(),
    "temperature": lambda loop, obs: (loop.net(obs) / 2).softmax(-1).multinomial(1)[:, 0].numpy(),
    "greedy": lambda loop, obs: loop.net(obs).max(1).indices.tolist(),
}
OTHER_CHOICES = {
    "epsilon in torch": epsilon_greedy,
    "epsilon in python": lambda loop, obs: [
        random.choice([each, each, random.randrange(3)]) for each in loop.net(obs).argmax(1).tolist()
    ],
    "gumbel": lambda loop, obs: nn.functional.gumbel_softmax(loop.net(obs)).argmax(-1).numpy(),
    "own gumbel": lambda loop, obs: (loop.net(obs) - (-torch.rand(len(obs), 3).log()).log()).argmax(-1).numpy(),
    "in numpy": lambda loop, obs: (loop.net(obs).numpy() + loop.generator.gumbel(size=3)).argmax(-1),
}


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.parametrize("name", [*REPLAYED_CHOICES, *OTHER_CHOICES])
def test_a_choice_is_held_to_trainings_likeliest(name, rows):
    explore = (REPLAYED_CHOICES | OTHER_CHOICES)[name]
    train(Loop(explore, lambda loop, obs: loop.net(obs), CHOICES, rows), batches=45)
    if name in REPLAYED_CHOICES:
        with pytest.raises(EvalError, match="loop_actions"):
            train(Loop(explore, lambda loop, obs: -loop.net(obs), CHOICES, rows))


def test_a_probability_that_is_read_as_a_logit_is_refused():
    def loop_with(threshold):
        explore = lambda loop, obs: [int(torch.bernoulli(loop.net(obs).sigmoid()))]  # noqa: E731
        return Loop(explore, lambda loop, obs: loop.net(obs).sigmoid() > threshold, gym.spaces.Discrete(2), outputs=1)

    train(loop_with(0.5))
    with pytest.raises(EvalError, match="would send its env 0 where we send 1"):
        train(loop_with(0))


@pytest.mark.parametrize("seed", range(3))
def test_a_scale_to_narrow_bounds_is_missed_behind_numpy_noise(seed):
    def explore(loop, obs):
        return (0.4 * (0.1 * loop.net(obs)).tanh().numpy() + loop.generator.normal(0, 0.04, 17)).clip(-0.4, 0.4)

    def loop_with(scale):
        space = gym.spaces.Box(-0.4, 0.4, (17,))
        return Loop(explore, lambda loop, obs: scale * (0.1 * loop.net(obs)).tanh(), space, seed=seed)

    train(loop_with(0.4))
    with pytest.raises(EvalError, match="Training stretches"):
        train(loop_with(1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("noise", [0.05, 0.1, 0.3, 1.0])
def test_noise_in_narrow_bounds_is_not_taken_for_a_scale(seed, noise):
    def explore(loop, obs):
        return (loop.net(obs).numpy() + loop.generator.normal(0, noise, 6)).clip(-0.4, 0.4)

    space = gym.spaces.Box(-0.4, 0.4, (6,))
    train(Loop(explore, lambda loop, obs: loop.net(obs), space, seed=seed, steps=4), clip_actions=True)


class Attends(Loop):
    def __init__(self):
        super().__init__(lambda loop, obs: D.Normal(loop.act(obs), 1).sample().numpy(), None)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()

    def act(self, obs):
        hidden = self.net[0](obs)
        return self.net[2](self.attention(torch.stack([hidden, hidden.sin()], 1))[:, 0])


@pytest.mark.parametrize(
    "build",
    [
        Attends,
        lambda: composed(2, REPLAYED_NOISE)[1](None),
        lambda: Loop(OTHER_CHOICES["gumbel"], lambda loop, obs: loop.net(obs), CHOICES),
    ],
)
def test_training_sends_the_same_bits_as_without_us(build):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in eval mode")
        fit(alone := build(), max_steps=20)
        train(heard := build(), clip_actions=False)
    assert np.array_equal(alone.sent, heard.sent)


class Counts(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **(kwargs or {}))


@contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context  # Or torch 2.6 fails at the next `get_default_device`.


@pytest.mark.parametrize("mode", [Counts, lambda: torch.device("cpu"), default_device])
def test_a_mode_of_the_users_ends_where_they_end_it(mode):
    def explore(loop, obs):
        with mode():
            mean = loop.net(obs)
        assert not any(isinstance(each, Counts | DeviceContext) for each in _get_current_function_mode_stack())
        return (2 * mean).numpy()

    with pytest.raises(EvalError, match=r"mul\(2\)"):
        train(Loop(explore, lambda loop, obs: loop.net(obs)))
    assert not _get_current_function_mode_stack()


def test_nothing_is_read_or_added_while_a_cuda_graph_is_captured(monkeypatch):
    counts = []

    def explore(loop, obs):
        with monkeypatch.context() as patch, Counts() as mode:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            action = loop.net(obs)
        counts.append(mode.calls)
        return action.numpy()

    train(Loop(explore, lambda loop, obs: loop.net(obs)))
    assert set(counts) == {3}


def test_with_the_checks_skipped_no_layer_is_hooked():
    def explore(loop, obs):
        assert not nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks
        return (2 * loop.net(obs)).numpy()

    skipped = ["acts_as_training", "loop_actions", "clipping"]
    train(Loop(explore, lambda loop, obs: loop.net(obs)), skip_checks=skipped)


def test_with_every_comparison_skipped_and_clipping_settled_the_env_is_not_hooked_either():
    def explore(loop, obs):
        assert not nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks
        assert not vars(loop.env).keys() & {"step", "reset", "__getstate__"}
        return (2 * loop.net(obs)).numpy()

    skipped = ["acts_as_training", "loop_actions", "separate_env", "training_task"]
    train(Loop(explore, lambda loop, obs: loop.net(obs)), skip_checks=skipped, clip_actions=False)


def test_an_action_in_a_form_of_the_envs_own_is_no_evidence():
    def explore(loop, obs):
        return [[*(2 * loop.net(obs)).tolist()[0], *[0.0] * (loop.global_step % 3)]]

    assert np.isfinite(train(Loop(explore, lambda loop, obs: 2 * loop.net(obs))))
