"""CORL's TD3+BC: the dataset is normalized once, before any batch exists, and the actor has an `act` for NumPy."""

import gymnasium as gym
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rl_eval_callback import RLEvalCallback
from tests.checks.advice import code_in, refusal, settings_from
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_checkpoint_scores, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import demonstrations, mlp


class Actor(nn.Module):
    def __init__(self, max_action):
        super().__init__()
        self.net, self.max_action = nn.Sequential(mlp(3, 1), nn.Tanh()), max_action

    def forward(self, state):
        return self.max_action * self.net(state)

    @torch.no_grad()
    def act(self, state, device="cpu"):
        state = torch.tensor(state.reshape(1, -1), device=device, dtype=torch.float32)
        return self(state).cpu().numpy().flatten()


class Transitions(L.LightningDataModule):
    def setup(self, stage):
        states, actions, rewards = (column.reshape(600, -1) for column in demonstrations())
        self.state_mean, self.state_std = states.mean(0), states.std(0) + 1e-3
        states = (states - self.state_mean) / self.state_std
        self.dataset = TensorDataset(*map(torch.tensor, (states, actions, rewards)))

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=32, shuffle=True)


class TD3BC(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = Actor(max_action=2.0), mlp(4, 1)

    def training_step(self, batch):
        state, action, reward = batch
        critic_loss = (self.critic(torch.cat([state, action], 1)) - reward).square().mean()
        pi = self.actor(state)
        return critic_loss - 0.1 * self.critic(torch.cat([state, pi], 1)).mean() + (pi - action).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def test_the_actor_alone_is_refused_and_the_printed_methods_work_also_from_a_checkpoint(monkeypatch):
    settings, data = {"policy": "actor", "num_episodes": EPISODES}, Transitions()
    message = refusal(fit, TD3BC(), RLEvalCallback("Pendulum-v1", **settings), data)
    for name in ("on_fit_start", "normalize"):
        exec(code_in(message, f"def {name}"), methods := {})
        monkeypatch.setattr(TD3BC, name, methods[name], raising=False)

    module = TD3BC()
    result = fit(module, RLEvalCallback("Pendulum-v1", **settings, **settings_from(message, "normalizer")), data)
    normalized = acting(lambda obs: module.actor.act((obs - data.state_mean) / data.state_std))
    expected = plain_loop(lambda: gym.make("Pendulum-v1"), normalized)
    assert_scores(result, expected)
    assert_checkpoint_scores(module, expected)
