"""SB3's own PPO under `VecNormalize`, with one round of collecting and learning in each training step."""

import gymnasium as gym
import lightning as L
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rl_eval_callback import EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop


class Learner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        env = VecNormalize(make_vec_env("Hopper-v5", n_envs=2))
        self.model = PPO("MlpPolicy", env, n_steps=16, batch_size=32, n_epochs=1, learning_rate=1e-2, seed=0)
        self.policy = self.model.policy

    def training_step(self, _):
        self.model.learn(32, reset_num_timesteps=False)

    def configure_optimizers(self):
        return None


def trained(module, **named):
    schedule = {"step_counter": "model.num_timesteps", "every_n_steps": 400}
    evaluation = RLEvalCallback("Hopper-v5", policy="model", num_episodes=EPISODES, **schedule, **named)
    return fit(module, evaluation, range(25), max_epochs=1)


def test_a_forgotten_normalizer_is_refused():
    with pytest.raises(EvalError, match=r"has VecNormalize.* name the training env in `normalizer`"):
        trained(Learner())


def test_with_it_named_it_plays_as_predict_does():
    module = Learner()
    result, model = trained(module, normalizer="model.env"), module.model
    predict = acting(lambda obs: model.predict(model.env.normalize_obs(obs), deterministic=True)[0])
    assert_scores(result, plain_loop(lambda: gym.make("Hopper-v5"), predict))
