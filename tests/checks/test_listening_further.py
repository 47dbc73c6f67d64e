"""Training is also heard when it acts on a history, acts rarely, or steps its env from a callback."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError
from tests import agents
from tests.fakes import Echo
from tests.training import Climber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")
REFUSED = "acts_as_training"


class Collector(L.Callback):
    """Acts at random, except at each `period`th step."""

    def __init__(self, scale=1, frames=None, period=1):
        self.env, self.scale, self.frames, self.period = gym.make("CartPole-v1"), scale, frames, period
        self.env.action_space.seed(0)
        self.begin(self.env.reset(seed=0)[0])

    def begin(self, obs):
        self.history = deque([obs] * (self.frames or 1), self.frames or 1)

    def on_train_batch_start(self, trainer, module, *_):
        self.play(trainer, module)

    def play(self, trainer, module):
        action = self.env.action_space.sample()
        if trainer.global_step % self.period == 0:
            action = module.net(torch.tensor(np.array(self.history))[None] * self.scale).argmax().item()
        obs, _, terminated, truncated, _ = self.env.step(action)
        self.begin(self.env.reset()[0]) if terminated or truncated else self.history.append(obs)


def train(collector, steps=60, **settings):
    module = Climber()
    module.net = nn.Sequential(nn.Flatten(), nn.Linear(4 * (collector.frames or 1), 2))
    evaluation = callback("CartPole-v1", policy="net", n_obs_steps=collector.frames, **settings)
    return fit(module, collector, evaluation, max_steps=steps).logger.column("eval/failed")


@pytest.mark.parametrize("frames", [None, 2, 5])
def test_a_forgotten_scale_is_refused_and_the_right_set_up_is_not(frames):
    assert train(Collector(frames=frames)) == [0, 0]
    with pytest.raises(EvalError, match=REFUSED):
        train(Collector(5, frames))
    assert train(Collector(5, frames), normalizer=lambda _: lambda obs: obs * 5) == [0, 0]


def test_a_policy_that_rarely_acts_is_heard_out_before_it_is_too_late_to_refuse():
    with pytest.raises(EvalError, match=REFUSED):
        train(Collector(5, period=150), steps=900)


def test_a_callback_that_evaluates_on_an_env_of_its_own_is_not_taken_for_training():
    class Evaluates(Collector):
        def on_train_batch_start(self, *_):
            pass

        def on_train_batch_end(self, trainer, module, *_):
            self.play(trainer, module)

    assert train(Evaluates(5)) == [0, 0]


def test_the_evaluation_env_is_refused_once_training_is_heard_to_step_it():
    class Shares(Climber):
        def training_step(self, *arguments):
            self.eval_env.reset()
            self.eval_env.step(np.zeros(1))
            return super().training_step(*arguments)

    module = Shares()
    module.eval_env = Echo()
    with pytest.raises(EvalError, match="separate_env"):
        fit(module, callback(module.eval_env), max_steps=3)


def test_another_thread_can_build_trainings_env_while_we_find_out_what_the_factory_sets():
    def make():
        with ThreadPoolExecutor(1) as collector:
            assert collector.submit(lambda: agents.Slope(7.0).width).result() == 7
        return agents.Slope()

    with pytest.raises(EvalError, match=r"has width=3\.0"):
        fit(agents.OffPolicy(lambda: agents.Slope(3.0)), callback(make, policy="actor"), max_steps=20)
