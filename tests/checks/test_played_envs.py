"""An env that both the evaluation and training step is refused, whatever the module calls it."""

import numpy as np
import pytest

from rl_eval_callback import EvalError
from tests.fakes import Echo
from tests.training import Climber, callback, diagonal, fit


class Steps(Climber):
    def training_step(self, *arguments):
        self.test_env.reset()
        self.test_env.step(np.zeros(1))
        return super().training_step(*arguments)


def fit_on_the_held_env(module):
    module.test_env = env = Echo()
    return fit(module, callback(lambda: env, num_envs=1, every_n_steps=1), max_steps=2)


def test_a_factory_that_returns_trainings_env_is_refused_though_its_name_says_test():
    with pytest.raises(EvalError, match="is the training env"):
        fit_on_the_held_env(Steps())


def test_a_factory_may_return_a_held_env_that_training_never_steps():
    assert fit_on_the_held_env(Climber()).logger.scores() == diagonal(0, 1, 2)
