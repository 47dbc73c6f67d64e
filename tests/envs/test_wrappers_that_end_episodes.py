"""To tell a wrapper's ending from a lost life, we call its `reset`. That may need the episode's seed or options."""

import gymnasium as gym
import pytest

from rl_eval_callback import EvalError, evaluate
from tests.envs.test_whose_reward import Checkpoints
from tests.fakes import Corridor, records, sync, zeros

READERS = {
    "seed": lambda seed, options: 2 + seed % 3,
    "options": lambda seed, options: options["steps"],
    "options that it empties": lambda seed, options: options.pop("steps"),
}


class EndsEarly(gym.Wrapper):
    def __init__(self, env, read):
        super().__init__(env)
        self.read = read

    def reset(self, *, seed=None, options=None):
        self.steps_left = self.read(seed, options)
        return self.env.reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps_left -= 1
        return observation, reward, terminated or not self.steps_left, truncated, info


@pytest.mark.parametrize("form", [lambda make: make, sync], ids=["factory", "sync"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_wrapper_whose_reset_needs_its_arguments_may_end_the_episode(read, form):
    env, options = form(lambda: EndsEarly(Corridor((9,)), read)), [{"steps": steps} for steps in (2, 3, 4)]
    assert records(evaluate(zeros, env, seed=0, reset_options=options, num_envs=2)) == [(2, 2), (3, 3), (4, 4)]


def test_a_game_of_several_lives_is_played_to_its_end_beneath_such_a_wrapper():
    def make():
        return EndsEarly(Checkpoints(Corridor((7,))), READERS["options"])

    assert records(evaluate(zeros, make, reset_options=[{"steps": 9}] * 2)) == [(7, 7)] * 2


def test_an_error_between_two_lives_is_not_taken_for_the_end_of_the_game():
    class Broken(Checkpoints):
        def reset(self, **keywords):
            if 0 < getattr(self.unwrapped, "t", 0) < 7:
                raise RuntimeError("No next life.")
            return super().reset(**keywords)

    with pytest.raises(EvalError, match=r"Stepping the env.*No next life"):
        evaluate(zeros, lambda: Broken(Corridor((7,))), num_episodes=1)
