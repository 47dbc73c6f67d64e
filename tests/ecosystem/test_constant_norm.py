"""An ObservationNorm that the evaluation env has too needs no naming, if its statistics are training's."""

from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import GymEnv, ObservationNorm, ParallelEnv, SerialEnv, TransformedEnv

from rl_eval_callback import EvalError
from tests.ecosystem.oracles import assert_close, torchrl_loop
from tests.training import Climber, callback, fit

pytestmark = pytest.mark.filterwarnings("error:.*skip_checks")


def pendulum():
    return GymEnv("Pendulum-v1", max_episode_steps=10)


def norm(scale=0.5):
    return ObservationNorm(loc=0.0, scale=scale, in_keys=["observation"])


def make(scale=0.5):
    return TransformedEnv(pendulum(), norm(scale))


class Collects(Climber):
    def __init__(self, env):
        super().__init__()
        network = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())
        self.env, self.policy = env, TensorDictModule(network, ["observation"], ["action"])

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.env.rollout(4, self.policy)
        return super().training_step(batch, batch_idx)


def assert_plain_loops_score(training, env, **settings):
    module, scorer = Collects(training), callback(env, policy="policy", **settings)
    try:
        fit(module, scorer, max_steps=3)
    finally:
        training.close(raise_if_closed=False)
    found = [(each.reward, each.length) for each in scorer.result.episodes]
    assert_close(found, torchrl_loop(make, module.policy, 2))


TRAINING = {
    "single": make,
    "serial": partial(SerialEnv, 2, make),
    "parallel": partial(ParallelEnv, 1, make, mp_start_method="fork"),
}


@pytest.mark.parametrize("name", TRAINING)
def test_the_same_factory_is_scored(name):
    assert_plain_loops_score(TRAINING[name](), make)


@pytest.mark.parametrize("name", TRAINING)
def test_other_statistics_are_refused(name):
    with pytest.raises(EvalError, match=r"ObservationNorm, with statistics.*outside any SerialEnv"):
        assert_plain_loops_score(TRAINING[name](), partial(make, 2.0))


def test_a_sub_env_with_statistics_of_its_own_is_refused():
    with pytest.raises(EvalError, match="ObservationNorm, with statistics"):
        assert_plain_loops_score(SerialEnv(2, [make, partial(make, 2.0)]), make)


def test_named_and_outside_the_batch_trainings_statistics_replace_the_others():
    assert_plain_loops_score(TransformedEnv(SerialEnv(2, pendulum), norm()), partial(make, 2.0), normalizer="env")
