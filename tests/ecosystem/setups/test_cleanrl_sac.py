"""CleanRL's SAC: `forward` gives (mean, log_std), and `get_action` gives (sample, log_prob, squashed mean)."""

import gymnasium as gym
import lightning as L
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import mlp


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.fc_mean, self.fc_logstd = nn.Linear(3, 32), nn.Linear(32, 1), nn.Linear(32, 1)
        self.register_buffer("action_scale", torch.tensor([2.0]))

    def forward(self, x):
        x = self.fc(x).relu()
        return self.fc_mean(x), 3.5 * self.fc_logstd(x).tanh() - 1.5

    def get_action(self, x):
        mean, log_std = self(x)
        normal = torch.distributions.Normal(mean, log_std.exp())
        squashed = (drawn := normal.rsample()).tanh()
        log_prob = normal.log_prob(drawn) - (self.action_scale * (1 - squashed.square()) + 1e-6).log()
        return squashed * self.action_scale, log_prob.sum(1, keepdim=True), mean.tanh() * self.action_scale


class SAC(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.envs = gym.make_vec("Pendulum-v1", 2, wrappers=[gym.wrappers.RecordEpisodeStatistics])
        self.actor, self.qf = Actor(), mlp(4, 1)
        self.obs, _ = self.envs.reset(seed=1)

    def training_step(self, _):
        obs = torch.Tensor(self.obs)
        actions, log_prob, _ = self.actor.get_action(obs)
        self.obs, rewards, *_ = self.envs.step(actions.detach().cpu().numpy())
        q_loss = (self.qf(torch.cat([obs, actions.detach()], 1))[:, 0] - torch.Tensor(rewards)).square().mean()
        return q_loss + (0.2 * log_prob - self.qf(torch.cat([obs, actions], 1))).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


class WithAct(SAC):
    def act(self, obs):
        return self.actor.get_action(obs)[2]


@pytest.mark.parametrize("policy", ["actor", "actor.get_action"])
def test_a_tuple_is_refused_since_any_part_could_be_the_action(policy):
    with pytest.raises(EvalError, match="Write a method that selects it"):
        fit(SAC(), RLEvalCallback("Pendulum-v1", policy=policy), range(100))


def test_a_method_that_selects_the_squashed_mean_works():
    module = WithAct()
    result = fit(module, RLEvalCallback("Pendulum-v1", policy="act", num_episodes=EPISODES), range(100))
    mean = acting(lambda obs: 2 * module.actor(torch.Tensor(obs))[0].tanh().numpy())
    assert_scores(result, plain_loop(lambda: gym.make("Pendulum-v1"), mean))
