"""Lightning's PPO template: a generator collects for the DataLoader, and the actor gives (distribution, sample)."""

import gymnasium as gym
import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from rl_eval_callback import RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import Stream, mlp


class GaussianActor(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.actor_net, self.log_std = mlp(inputs, outputs), nn.Parameter(torch.full([outputs], -0.5))

    def forward(self, states):
        pi = torch.distributions.Normal(self.actor_net(states), self.log_std.exp())
        return pi, pi.sample()


class PPO(L.LightningModule):
    def __init__(self, env):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.env = gym.make(env)
        (inputs,), (outputs,) = self.env.observation_space.shape, self.env.action_space.shape
        self.actor, self.critic = GaussianActor(inputs, outputs), mlp(inputs, 1)
        self.state = torch.FloatTensor(self.env.reset(seed=0)[0])

    def forward(self, x):
        return *self.actor(x), self.critic(x)

    def collect(self):
        samples = []
        for _ in range(64):
            with torch.no_grad():
                pi, action, value = self(self.state)
            following, reward, terminated, truncated, _ = self.env.step(action.cpu().numpy())
            samples.append((self.state, action, pi.log_prob(action).sum(-1), float(reward), value.item()))
            self.state = torch.FloatTensor(self.env.reset()[0] if terminated or truncated else following)
        yield from samples

    def training_step(self, batch):
        state, action, old_log_prob, reward, value = batch
        advantage = (reward - value - (reward - value).mean()).float()
        ratio = (self.actor(state)[0].log_prob(action).sum(-1) - old_log_prob).exp()
        actor_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        critic_loss = (self.critic(state)[:, 0] - reward).square().mean()
        for optimizer, loss in zip(self.optimizers(), (actor_loss, critic_loss), strict=True):
            self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters(), 1e-2) for network in (self.actor, self.critic)]

    def train_dataloader(self):
        return DataLoader(Stream(self.collect), batch_size=16)


@pytest.mark.parametrize("named", [{}, {"policy": "actor"}])
def test_it_runs_at_once_and_plays_the_mean(named):
    module = PPO("Hopper-v5")
    result = fit(module, RLEvalCallback("Hopper-v5", num_episodes=EPISODES, **named))
    mean = acting(lambda obs: module.actor.actor_net(torch.FloatTensor(obs)).numpy())
    assert_scores(result, plain_loop(lambda: gym.make("Hopper-v5"), mean))
