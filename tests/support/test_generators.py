"""A fingerprint of the global generators differs exactly when one of them has moved."""

import random

import numpy as np
import pytest
import torch

from rl_eval_callback.support.generators import generator_fingerprint, kept_generators


@pytest.mark.parametrize(
    "draw",
    [random.random, lambda: random.gauss(0, 1), lambda: random.getrandbits(1), np.random.rand, lambda: torch.rand(1)],
)
def test_each_draw_shows_and_putting_the_states_back_undoes_it(draw):
    before = generator_fingerprint()
    with kept_generators():
        seen = [repr(generator_fingerprint()) for _ in range(700) if draw() is not None]
    assert (len(set(seen)), generator_fingerprint()) == (700, before)
