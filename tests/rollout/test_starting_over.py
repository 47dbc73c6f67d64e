"""Starting over ends, and `on_step` hears nothing of the tries that were given up."""

from functools import partial

import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, evaluate
from rl_eval_callback.errors import StartOver
from tests.fakes import Corridor, Opaque, sync, zeros


class Tells(Corridor):
    """Its info holds each step's reward, in an array that it writes over."""

    def __init__(self, pay):
        super().__init__((5,))
        self.pay, self.info_of_all_steps = pay, {"reward": np.zeros(1)}

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        self.info_of_all_steps["reward"][0] = reward = self.pay(self)
        return observation, reward, *ends, self.info_of_all_steps


PAYS = {
    "global draws": lambda env: np.random.rand(),
    "wear": lambda env: float(env.total_steps),
    "a late sequence": lambda env: float(len(env.seeds) // 3),
}


@pytest.mark.parametrize("settings", [{}, {"num_envs": 2}, {"num_workers": 1, "policy_in_workers": False}])
@pytest.mark.parametrize("pay", PAYS)
def test_on_step_hears_each_scored_step_once(pay, settings):
    heard = []
    result = evaluate(zeros, partial(Tells, PAYS[pay]), num_episodes=4, on_step=heard.append, **settings)
    assert len(heard) == 20
    assert sum(info["reward"][0] for info in heard) == pytest.approx(result.returns.sum())


def test_on_step_hears_each_step_of_a_batch_that_wears_once():
    heard = []
    evaluate(zeros, lambda: Opaque(sync(partial(Tells, PAYS["wear"]))), num_episodes=4, on_step=heard.append)
    assert [info["reward"].tolist() for info in heard] == [[[step], [step]] for step in (1, 2, 3, 4, 5)] * 2


def test_an_env_that_we_are_handed_is_heard_as_it_steps():
    env, times = Corridor(), []
    evaluate(zeros, env, num_episodes=2, on_step=lambda info: times.append(env.t))
    assert times == [1, 2, 3] * 2


def test_an_evaluation_that_always_starts_over_is_an_error():
    class Restless(Corridor):
        def reset(self, *, seed=None, options=None):
            raise StartOver("It is never content.")

    with pytest.raises(EvalError, match=r"started over 24 times.*never content"):
        evaluate(lambda obs: torch.zeros(len(obs)), Restless, num_envs=1)
