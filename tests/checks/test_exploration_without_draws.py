"""Exploration that torch does not draw: what the record can tell from a slip, and what has to be skipped."""

import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError
from tests.checks.test_same_action import BOX, CHOICES, Loop, train
from tests.checks.test_same_observation import score_without_noise

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


def plain(loop, obs):
    return loop.net(obs)


def ensemble(loop, obs):
    return torch.stack([loop.net(obs), 3 * loop.spread(obs)]).mean(0)


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.parametrize(
    ("space", "choose"), [(BOX, lambda values: values), (CHOICES, lambda scores: scores.argmax(1))]
)
def test_training_may_act_with_one_head_of_the_ensemble_that_is_scored(space, choose, rows):
    one_head = Loop(lambda loop, obs: choose(loop.net(obs)).numpy(), ensemble, space, rows)
    all_heads = Loop(lambda loop, obs: choose(ensemble(loop, obs)).numpy(), ensemble, space, rows)
    assert train(one_head, batches=45, clip_actions=False) == train(all_heads, clip_actions=False)


def test_the_wrong_one_of_two_heads_is_still_refused():
    with pytest.raises(EvalError, match="loop_actions"):
        train(Loop(lambda loop, obs: loop.net(obs).numpy(), lambda loop, obs: (loop.net(obs), loop.spread(obs))[1]))


def test_a_bonus_from_a_network_of_its_own_is_no_evidence():
    curious = Loop(lambda loop, obs: (loop.net(obs) + loop.spread(obs).abs()).numpy(), plain)
    assert train(curious, batches=45) == score_without_noise(None)


def noisy_in_numpy(loop, obs):
    return loop.net(torch.tensor(obs.numpy() + loop.generator.normal(0, 0.1, 4)).float()).numpy()


@pytest.mark.parametrize(
    ("explore", "check"),
    [(noisy_in_numpy, "acts_as_training"), (lambda loop, obs: loop.net(obs).numpy() + np.float32(0.3), "loop_actions")],
)
def test_what_cannot_be_told_from_a_slip_is_scored_once_its_check_is_skipped(explore, check):
    with pytest.raises(EvalError, match=check):
        train(Loop(explore, plain))
    assert train(Loop(explore, plain), skip_checks=[check]) == score_without_noise(None)
