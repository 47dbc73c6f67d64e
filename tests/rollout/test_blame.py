"""When the user's code fails, the error says whose code it was, and where."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Echo, Opaque, identity, sync


class Breaks(Echo):
    def __init__(self, where):
        super().__init__(length=3)
        self.where = where

    def reset(self, *, seed=None, options=None):
        self.is_broken = seed == 3
        if self.is_broken and self.where == "reset":
            raise OSError("no level")
        return super().reset(seed=seed)

    def step(self, action):
        if self.is_broken and self.t == 1:
            raise OSError("no floor")
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Breaks, "reset"), r"reset for episode 3 \(seed 3\) raised OSError: no level"),
        (lambda: Opaque(sync(partial(Breaks, "reset"))), "reset with seed 2 raised OSError: no level"),
        (lambda: Opaque(sync(partial(Breaks, "step"))), r"episodes 2 to 3 \(seeds 2 to 3\), step 2 raised OSError"),
    ],
)
def test_an_env_that_raises_is_blamed_and_its_error_is_the_cause(env, message):
    with pytest.raises(EvalError, match=message) as caught:
        evaluate(identity, env, seed=0, num_episodes=4)
    assert isinstance(caught.value.__cause__, OSError)


def test_a_normalizer_that_returns_nothing_is_refused():
    with pytest.raises(EvalError, match="must return observations, not None"):
        evaluate(identity, Echo, normalizer=lambda obs: None)


def test_a_training_env_that_normalizes_twice_is_refused():
    training = gym.wrappers.NormalizeObservation(gym.wrappers.NormalizeObservation(Echo()))
    with pytest.raises(EvalError, match="normalizes its observations twice"):
        evaluate(identity, Echo, normalizer=training)


def test_a_batched_env_whose_wrapper_pays_another_reward_is_refused():
    class Bonus(Opaque):
        def step(self, actions):
            obs, reward, *rest = self.env.step(actions)
            return obs, reward + np.float64(1), *rest

    with pytest.raises(EvalError, match=r"pays 1 where its wrappers \(Bonus\) pay 2"):
        evaluate(identity, lambda: Bonus(sync(Echo)))
    marked = gym.wrappers.vector.RecordEpisodeStatistics
    assert evaluate(identity, lambda: Bonus(marked(sync(Echo)))).metrics["avg_reward"] == 1


def test_a_function_that_cannot_be_imported_is_refused_by_name():
    with pytest.raises(EvalError, match=r"`success='tests.fakes:absent'` cannot be imported"):
        evaluate(identity, Echo, success="tests.fakes:absent")
