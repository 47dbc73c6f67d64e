"""ProtoMotions: TensorDicts in and out, lazy layers, and a normalizer that appears and updates inside `forward`."""

import gymnasium as gym
import lightning as L
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rl_eval_callback import RLEvalCallback
from tests.commands import command
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_checkpoint_scores, assert_scores, fit, plain_loop


def make_env():
    env = gym.make("Hopper-v5")
    space = gym.spaces.Dict({key: gym.spaces.Box(-1e9, 1e9, (n,), float) for key, n in (("pose", 5), ("speed", 6))})
    return gym.wrappers.TransformObservation(env, lambda x: {"pose": x[:5], "speed": x[5:]}, space)


class RunningMeanStd(nn.Module):
    def forward(self, x):
        if not hasattr(self, "mean"):
            self.register_buffer("mean", torch.zeros(x.shape[-1], dtype=torch.float64))
            self.register_buffer("var", torch.ones(x.shape[-1], dtype=torch.float64))
            self.register_buffer("count", torch.ones((), dtype=torch.long))
        normalized = ((x - self.mean.float()) / (self.var.float() + 1e-5).sqrt()).clamp(-5, 5)
        if self.training:
            self.count += len(x)
            self.var.lerp_((x.detach() - self.mean).square().mean(0), len(x) / self.count.item())
            self.mean.lerp_(x.detach().mean(0).double(), len(x) / self.count.item())
        return normalized


class Model(TensorDictModuleBase):
    def __init__(self):
        super().__init__()
        self.in_keys, self.out_keys = ["pose", "speed"], ["action", "mean_action", "value"]
        self.norm, self.logstd = RunningMeanStd(), nn.Parameter(torch.full([3], -1.0), requires_grad=False)
        self.mu = nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(3), nn.Tanh())
        self.critic = nn.LazyLinear(1)

    def forward(self, tensordict):
        x = self.norm(torch.cat([tensordict[key] for key in self.in_keys], -1))
        tensordict["mean_action"], tensordict["value"] = self.mu(x), self.critic(x)
        tensordict["action"] = torch.distributions.Normal(tensordict["mean_action"], self.logstd.exp()).sample()
        return tensordict


class PPO(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.env, self.model = gym.vector.SyncVectorEnv([make_env] * 4), Model()

    def setup(self, stage):
        self.obs, _ = self.env.reset(seed=0)
        with torch.no_grad():
            self.model(TensorDict(self.obs, batch_size=[4]).float())

    def training_step(self, _):
        self.model.eval()
        with torch.no_grad():
            played = self.model(TensorDict(self.obs, batch_size=[4]).float())
        self.obs, rewards, *_ = self.env.step(played["action"].numpy())
        self.model.train()
        again = self.model(played.select(*self.model.in_keys))
        advantage = torch.Tensor(rewards)[:, None] - again["value"]
        return (advantage.square() + advantage.detach() * (again["mean_action"] - played["action"]).square()).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def plain_scores(model):
    def act(obs):
        normalized = (torch.Tensor(obs) - model.norm.mean.float()) / (model.norm.var.float() + 1e-5).sqrt()
        return model.mu(normalized.clamp(-5, 5)).numpy()

    return plain_loop(lambda: gym.make("Hopper-v5"), acting(act))


def test_it_runs_at_once_and_plays_the_mean_action_with_frozen_statistics():
    module = PPO()
    result = fit(module, RLEvalCallback(make_env, policy="model", num_episodes=EPISODES), range(100))
    assert module.model.norm.count == 1 + 4 + 40 * 4  # Training's observations alone.
    assert_scores(result, plain_scores(module.model))


class Materialized(PPO):
    def __init__(self):
        super().__init__()
        self.model.eval()(TensorDict(self.env.observation_space.sample(), batch_size=[4]).float())


def test_its_checkpoint_opens_once_the_constructor_makes_the_statistics():
    module, flags = PPO(), ["--env", f"{__name__}.make_env"]
    fit(module, RLEvalCallback(make_env, policy="model", num_episodes=EPISODES), range(100))
    module.trainer.save_checkpoint("last.ckpt", weights_only=False)
    refusal = command("last.ckpt", "--module", f"{__name__}.PPO", *flags, status=1).err
    assert "Make in the constructor what `setup` or a first call adds" in refusal
    assert_checkpoint_scores(module, plain_scores(module.model), *flags, cls=Materialized)
