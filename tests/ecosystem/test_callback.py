"""Third-party policies and training envs as attributes of a LightningModule."""

import lightning as L
import pytest
import torch
from stable_baselines3 import PPO
from tensordict.nn import TensorDictModule

from rl_eval_callback import EvalError, RLEvalCallback, evaluate, load_normalizer
from tests.checkpoints.test_stored_formats import (
    FORMATS,
    assert_an_envs_statistics_deploy_and_resume,
    assert_repeats_its_score,
)
from tests.ecosystem.test_normalizers import (
    CASES,
    KEY,
    hidden_normalizer,
    observation_norm,
    pendulum,
    trained,
    vec_normalize,
)
from tests.fakes import mlp
from tests.stored_normalizers import DATA, InTorchRL


class Collector(L.LightningModule):
    """Its training moves only the env's statistics."""

    def __init__(self, actor, envs):
        super().__init__()
        self.actor, self.envs = actor, envs
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        trained(self.envs)
        return self.unused * 0

    def configure_optimizers(self):
        return torch.optim.SGD([self.unused], 0.1)


def fit(module, env, **settings):
    callback = RLEvalCallback(env, policy="actor", num_episodes=2, every_n_steps=1, **settings)
    trainer = L.Trainer(max_epochs=1, callbacks=[callback], logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.fit(module, range(2))
    return trainer


def torchrl_actor():
    return TensorDictModule(mlp(3, 1), KEY, ["action"])


@pytest.mark.parametrize(
    ("make_actor", "make_env"),
    [(lambda: PPO("MlpPolicy", "Pendulum-v1"), vec_normalize), (torchrl_actor, CASES["VecNormV2"].factory)],
    ids=["sb3", "torchrl"],
)
def test_a_checkpoints_statistics_reproduce_its_score(make_actor, make_env):
    module = Collector(make_actor(), make_env())
    trainer = fit(module, make_env, normalizer="envs")
    trainer.save_checkpoint("last.ckpt")
    trained(module.envs)
    again = evaluate(module.actor, make_env, normalizer=load_normalizer("last.ckpt"), num_episodes=2)
    assert again.metrics["avg_reward"] == pytest.approx(trainer.callback_metrics["eval/avg_reward"].item())


def test_an_observation_norm_must_be_named_since_each_env_draws_its_own():
    with pytest.raises(EvalError, match="Name that env in `normalizer`"):
        fit(Collector(torchrl_actor(), observation_norm()), observation_norm)


def test_a_normalizer_inside_trainings_sub_envs_is_not_overlooked():
    with pytest.raises(EvalError, match="training env has VecNormV2"):
        fit(Collector(torchrl_actor(), hidden_normalizer()), pendulum)


@pytest.mark.parametrize("number", FORMATS)
def test_torchrls_statistics_in_a_released_checkpoint_repeat_their_score(number):
    path = DATA / f"format-{number}-torchrl.ckpt"
    assert_repeats_its_score(InTorchRL, path)
    assert_an_envs_statistics_deploy_and_resume(InTorchRL, path)
