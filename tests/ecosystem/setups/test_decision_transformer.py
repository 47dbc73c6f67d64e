"""CORL's Decision Transformer: the dataset normalizes each window, and the model reads returns, states and actions."""

import re

import gymnasium as gym
import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from rl_eval_callback import Actor, EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import demonstrations

CONTEXT, REWARD_SCALE, TARGET_RETURN = 4, 0.001, -300.0


class Windows(Dataset):
    def __init__(self):
        self.states, self.actions, rewards = map(torch.tensor, demonstrations())
        self.returns = rewards[..., 0].flip(1).cumsum(1).flip(1) * REWARD_SCALE
        self.state_mean, self.state_std = self.states.mean((0, 1)), self.states.std((0, 1)) + 1e-6

    def __len__(self):
        return 3 * 190

    def __getitem__(self, index):
        episode, times = index % 3, torch.arange(CONTEXT) + index // 3
        states = (self.states[episode, times] - self.state_mean) / self.state_std
        return states, self.actions[episode, times], self.returns[episode, times], times


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.state_emb, self.action_emb, self.return_emb = nn.Linear(3, 8), nn.Linear(1, 8), nn.Linear(1, 8)
        self.timestep_emb, self.action_head = nn.Embedding(200, 8), nn.Linear(8, 1)
        self.block = nn.TransformerEncoderLayer(8, 1, 16, dropout=0.1, batch_first=True)

    def forward(self, states, actions, returns_to_go, time_steps):
        tokens = [self.return_emb(returns_to_go[..., None]), self.state_emb(states), self.action_emb(actions)]
        sequence = (torch.stack(tokens, 2) + self.timestep_emb(time_steps)[:, :, None]).flatten(1, 2)
        causal = nn.Transformer.generate_square_subsequent_mask(sequence.shape[1])
        return 2 * self.action_head(self.block(sequence, causal)[:, 1::3]).tanh()


class DecisionTransformer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.dataset = Transformer(), Windows()

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=16, shuffle=True)

    def training_step(self, batch):
        return (self.model(*batch) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


class Rollout(Actor):
    def __init__(self, model):
        self.model = model

    def reset(self):
        self.to_go, self.states, self.actions, self.returns, self.times = TARGET_RETURN, [], [], [], []

    def act(self, step):
        self.to_go = self.to_go - step.reward
        self.actions[-1:] = [step.action, torch.zeros_like(step.action)]
        self.states.append(step.observation)
        self.returns.append(self.to_go * REWARD_SCALE)
        self.times.append(step.time)
        columns = (self.states, self.actions, self.returns, self.times)
        return self.model(*(torch.stack(column[-min(CONTEXT, len(self.states)) :], 1) for column in columns))[:, -1]


class WithRollout(DecisionTransformer):
    def __init__(self):
        super().__init__()
        self.rollout = Rollout(self.model)

    def normalize(self, obs):
        return (obs - self.dataset.state_mean) / self.dataset.state_std


def test_the_manuals_actor_is_refused_until_it_gets_the_datasets_statistics():
    fix = "return (obs - self.dataset.state_mean) / self.dataset.state_std`, and pass `normalizer='normalize'`"
    with pytest.raises(EvalError, match=re.escape(fix)):
        fit(WithRollout(), RLEvalCallback("Pendulum-v1", policy="rollout"))


def test_with_them_it_plays_as_corls_rollout_does():
    module = WithRollout()
    result = fit(module, RLEvalCallback("Pendulum-v1", policy="rollout", normalizer="normalize", num_episodes=EPISODES))

    def play(env, obs):
        states, actions, times = torch.zeros(1, 200, 3), torch.zeros(1, 200, 1), torch.arange(200)[None]
        returns = torch.full((1, 201), TARGET_RETURN * REWARD_SCALE)
        for time in range(200):
            states[0, time] = (torch.tensor(obs) - module.dataset.state_mean) / module.dataset.state_std
            window = (column[:, : time + 1][:, -CONTEXT:] for column in (states, actions, returns, times))
            actions[0, time] = module.model.eval()(*window)[0, -1]
            yield (step := env.step(actions[0, time].numpy()))
            obs, returns[0, time + 1] = step[0], returns[0, time] - step[1] * REWARD_SCALE

    assert_scores(result, plain_loop(lambda: gym.make("Pendulum-v1"), play))
