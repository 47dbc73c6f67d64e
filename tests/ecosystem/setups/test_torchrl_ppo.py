"""TorchRL's PPO tutorial: a collector steps a `TransformedEnv` whose `ObservationNorm` was fitted to random steps."""

import gymnasium as gym
import lightning as L
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Compose, DoubleToFloat, GymEnv, ObservationNorm, StepCounter, TransformedEnv
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss

from rl_eval_callback import EvalError, RLEvalCallback
from tests.commands import command
from tests.ecosystem.oracles import torchrl_loop
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_checkpoint_scores, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import mlp

TASK = "InvertedDoublePendulum-v5"


def make_env():
    transforms = Compose(ObservationNorm(in_keys=["observation"]), DoubleToFloat(), StepCounter())
    env = TransformedEnv(GymEnv(TASK), transforms)
    env.set_seed(int(torch.randint(1000, ())))
    env.transform[0].init_stats(num_iter=50, reduce_dim=0, cat_dim=0)
    return env


class PPO(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.env, self.net = make_env(), nn.Sequential(mlp(9, 2, nn.Tanh), NormalParamExtractor())
        self.actor = ProbabilisticActor(
            TensorDictModule(self.net, in_keys=["observation"], out_keys=["loc", "scale"]),
            spec=self.env.action_spec,
            in_keys=["loc", "scale"],
            distribution_class=TanhNormal,
            return_log_prob=True,
        )
        self.loss = ClipPPOLoss(self.actor, ValueOperator(mlp(9, 1), in_keys=["observation"]))

    def train_dataloader(self):
        return Collector(self.env, self.actor, frames_per_batch=8, total_frames=8 * 25)

    def training_step(self, batch):
        losses = self.loss(batch)
        return losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.loss.parameters(), 3e-3)


def test_the_factory_alone_is_refused_since_it_fits_other_statistics():
    with pytest.raises(EvalError, match=r"has ObservationNorm.* Name that env in `normalizer`"):
        fit(PPO(), RLEvalCallback(make_env, policy="actor"))


def plain_scores(module):
    def with_trainings_statistics():
        env = make_env()
        env.transform[0].load_state_dict(module.env.transform[0].state_dict())
        return env

    return torchrl_loop(with_trainings_statistics, module.actor, EPISODES)


def test_with_trainings_statistics_it_plays_as_torchrls_rollout_does():
    module = PPO()
    result = fit(module, RLEvalCallback(make_env, policy="actor", normalizer="env", num_episodes=EPISODES), steps=25)
    assert_scores(result, plain_scores(module))


def test_the_bare_id_gets_those_statistics_too():
    module = PPO()
    result = fit(module, RLEvalCallback(TASK, policy="actor", normalizer="env", num_episodes=EPISODES), steps=25)
    norm = module.env.transform[0]
    mean = acting(lambda obs: module.net((torch.tensor(obs) * norm.scale + norm.loc).float())[0].tanh().numpy())
    assert_scores(result, plain_loop(lambda: gym.make(TASK), mean))


class Lenient(PPO):
    def __init__(self):
        super().__init__()
        self.strict_loading = False


def test_its_checkpoint_opens_without_the_keys_that_torchrl_adds_and_renames():
    module, flags = PPO(), ["--env", f"{__name__}.make_env"]
    fit(module, RLEvalCallback(make_env, policy="actor", normalizer="env", num_episodes=EPISODES), steps=25)
    module.trainer.save_checkpoint("last.ckpt", weights_only=False)
    refusal = command("last.ckpt", "--module", f"{__name__}.PPO", *flags, status=1).err
    assert "`self.strict_loading = False`" in refusal
    assert_checkpoint_scores(module, plain_scores(module), *flags, cls=Lenient)
