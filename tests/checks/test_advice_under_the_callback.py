"""Advice, followed as printed, under the callback: there a plain function is called with the module."""

import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.checks.advice import code_in, refusal, run_from, settings_from
from tests.fakes import plain_loop, records
from tests.remembering import EPISODES, Choices, Digits, alone, close_to
from tests.training import Climber, callback, fit, weight_in


def score(env=Digits, parts=None, methods=None, **settings):
    """Of a module that has these attributes and methods."""
    module = type("Agent", (Climber,), methods or {})()
    for name, part in (parts or {}).items():
        setattr(module, name, part)
    fit(module, scorer := callback(env, num_episodes=EPISODES, **settings), max_steps=1)
    return records(scorer.result)


def first_digit(obs):
    return obs[:, :1]


def test_for_a_function_that_is_itself_the_policy():
    assert "make it a method of the module and give that method's name" in refusal(score, policy=first_digit)
    assert score(methods={"act": lambda self, obs: first_digit(obs)}, policy="act") == alone(first_digit)


def test_for_a_function_that_is_itself_the_normalizer():
    def halve(obs):
        return obs / 2

    run = partial(score, parts={"net": (net := nn.Linear(2, 1))}, policy="net")
    assert "make it a method of the module and give that method's name" in refusal(run, normalizer=halve)
    ours = run(methods={"halve": lambda self, obs: halve(obs)}, normalizer="halve")
    assert ours == close_to(alone(lambda obs: net(obs / 2)))


def test_for_a_dict_with_one_entry():
    def env():
        space = gym.spaces.Dict(digits=Digits.observation_space)
        return gym.wrappers.TransformObservation(Digits(), lambda obs: {"digits": obs}, space)

    run = partial(score, env, {"net": (net := nn.Linear(2, 1))})
    message = refusal(run, policy="net")
    methods = {"act": lambda self, obs: self.net(run_from(message, "obs", obs=obs))}
    assert run(methods, policy="act") == close_to(alone(net))


def test_for_two_ways_to_act():
    class Squashes(nn.Linear):
        def get_action(self, obs):
            return self(obs / 9).tanh()

    run = partial(score, parts={"net": (net := Squashes(2, 1))})
    names = re.search(r"add '(\w+)' or '(\w+)' to its path", refusal(run, policy="net")).groups()
    for name in names:
        assert run(policy=f"net.{name}") == close_to(alone(getattr(net, name)))


class Masked(Choices):
    def action_masks(self):
        return np.array([True, self.env.t % 2 == 0])


def test_both_pieces_for_a_mask_that_is_used_in_another_way():
    def doubles_the_forbidden(self, obs, mask=None):
        return torch.tensor([1.0, 2.0]).expand(len(obs), 2) * (1 if mask is None else 2 - mask.float())

    message = refusal(score, Masked, methods={"act": doubles_the_forbidden}, policy="act")
    assert "takes only the observations" in message
    methods = {"inner": doubles_the_forbidden, "act": lambda self, obs: self.inner(obs)}
    assert score(Masked, methods=methods, policy="act") == alone(lambda obs: torch.ones(1), env=Masked)

    name = code_in(message, "action_")
    renamed = eval(f"lambda self, obs, {name}: torch.tensor([1, 2.0]) * {name}")
    envs = []
    expected = plain_loop(lambda: envs.append(Masked()) or envs[-1], lambda _: envs[-1].action_masks()[1], EPISODES)
    assert score(Masked, methods={"act": renamed}, policy="act") == expected


def drops_its_state(self, obs):
    return self.head(hidden := self.cell(obs)), hidden


def keeps_its_state(self, obs):
    self.hidden = self.cell(obs, getattr(self, "hidden", None))
    return self.head(self.hidden)


def has_another_name_for_it(self, obs, so_far):
    return self.head(hidden := self.cell(obs, so_far)), hidden


@pytest.mark.parametrize("act", [drops_its_state, keeps_its_state, has_another_name_for_it])
def test_for_a_recurrent_state(act):
    cell, head, hidden = nn.GRUCell(2, 4), nn.Linear(4, 1), [None]
    run = partial(score, parts={"cell": cell, "head": head}, policy="act")
    form = code_in(refusal(run, methods={"act": act}), "policy(")
    obs, state = re.fullmatch(r"policy\((\w+), (\w+)\) -> \(action, state\)", form).groups()
    method = eval(f"lambda self, {obs}, {state}: (self.head(new := self.cell({obs}, {state})), new)")

    def plain(obs):
        hidden[0] = cell(obs, hidden[0])
        return head(hidden[0])

    assert run(methods={"act": method}) == close_to(alone(plain, lambda: hidden.__setitem__(0, None)))


@pytest.mark.parametrize("array", [torch.tensor, np.float32, np.float64])
def test_for_loose_statistics(array):
    parts = {"net": (net := nn.Linear(2, 1)), "obs_mean": array([4.0, 6.0]), "obs_std": array([2.0, 3.0])}
    message, methods = refusal(score, parts=parts, policy="net"), {}
    exec(code_in(message, "def "), {}, methods)
    expected = alone(lambda obs: net((obs - torch.tensor([4, 6])) / torch.tensor([2, 3])))
    assert score(Digits, parts, methods, policy="net", **settings_from(message, "normalizer=")) == close_to(expected)


class Moments:
    def __init__(self):
        self.mean = torch.tensor([4.0, 6.0])


class Centres(Moments):
    def normalize(self, obs):
        return obs - self.mean


@pytest.mark.parametrize("cls", [Moments, Centres])
def test_for_a_normalizer_that_nothing_calls(cls):
    net = nn.Linear(2, 1)
    message = refusal(score, parts={"net": net, "rms": cls()}, policy="net")
    assert ("`normalize(obs)` method" in message) == (cls is Moments)
    ours = score(parts={"net": net, "rms": Centres()}, policy="net", **settings_from(message, "normalizer="))
    assert ours == close_to(alone(lambda obs: net(Centres().normalize(obs))))


def test_for_a_wrapper_with_blank_statistics():
    def env():
        return gym.wrappers.NormalizeObservation(Digits())

    training, net = env(), nn.Linear(2, 1)
    for seed in range(9):
        training.reset(seed=seed)
    run = partial(score, env, {"net": net, "envs": training}, policy="net")
    mean, std = (torch.tensor(each).float() for each in (training.obs_rms.mean, (training.obs_rms.var + 1e-8) ** 0.5))
    assert run(**settings_from(refusal(run), "normalizer=")) == close_to(alone(lambda obs: net((obs - mean) / std)))


class Hasty(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([4.0, 6.0]))

    def forward(self, obs):
        self.mean.lerp_(obs.mean(0), 0.1)
        return obs - self.mean


class OnlyInTraining(Hasty):
    def forward(self, obs):
        return super().forward(obs) if self.training else obs - self.mean


def test_both_pieces_for_a_normalizer_that_updates_before_it_answers():
    def run(normalizer):
        return score(parts={"net": net, "norm": normalizer}, policy="net", normalizer="norm")

    net = nn.Linear(2, 1)
    switch = code_in(refusal(run, Hasty()), "update")
    forward = eval(f"lambda self, obs, {switch}: Hasty.forward(self, obs) if update else obs - self.mean")
    expected = close_to(alone(lambda obs: net(obs - Hasty().mean)))
    assert run(OnlyInTraining()) == expected
    assert run(type("Switched", (Hasty,), {"forward": forward})()) == expected


def test_for_a_distribution_without_a_mode():
    class Own(torch.distributions.Distribution):
        def __init__(self, centre):
            super().__init__(centre.shape, validate_args=False)
            self.centre = centre

        def sample(self, sample_shape=()):
            return self.centre + torch.rand_like(self.centre) - 0.5

    name = code_in(refusal(score, methods={"act": lambda self, obs: Own(obs[:, :1])}, policy="act"), "mode")
    mended = type("Mended", (Own,), {name: property(lambda self: self.centre)})
    assert score(methods={"act": lambda self, obs: mended(obs[:, :1])}, policy="act") == alone(first_digit)


def test_for_scores_that_are_to_be_sampled_from():
    def certain(obs):
        return 1000 * (obs - torch.tensor([0.5, 0]))

    run = partial(score, Choices, policy="act", deterministic=False)
    name = code_in(refusal(run, methods={"act": lambda self, obs: certain(obs)}), "Cat")
    methods = {"act": lambda self, obs: getattr(torch.distributions, name)(logits=certain(obs))}
    assert run(methods=methods) == alone(lambda obs: certain(obs).argmax(1), env=Choices)


def test_for_a_fit_without_a_validation_loop():
    message = refusal(fit, Climber(), callback(during_validation=True), max_steps=2)
    methods = {"validation_step": lambda *_: None, "val_dataloader": lambda self: run_from(message, "[")}
    trainer = fit(type("Mended", (Climber,), methods)(batches=2), callback(during_validation=True), max_epochs=2)
    assert trainer.logger.column("eval/avg_reward")[-2:] == [2, 4]


def test_for_a_monitor_that_would_keep_the_worst():
    with pytest.warns(UserWarning, match="as better") as caught:
        fit(Climber(), callback(), ModelCheckpoint(monitor="eval/avg_reward"), max_steps=1)
    mode = re.search(r"Pass mode='(\w+)'", " ".join(str(each.message) for each in caught))[1]
    saver = ModelCheckpoint("best", monitor="eval/avg_reward", mode=mode)
    fit(Climber({1: 1.0, 2: 5.0, 3: 2.0}), callback(every_n_steps=1), saver, max_steps=3)
    assert (saver.best_model_score.item(), weight_in(saver.best_model_path)) == (5, 2)
