"""sheeprl's Dreamer: the player keeps a latent state for each env, which `init_states` blanks."""

import gymnasium as gym
import lightning as L
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import mlp


class Player(nn.Module):
    def __init__(self, num_envs):
        super().__init__()
        self.encoder, self.cell, self.actor = mlp(3, 8), nn.GRUCell(9, 8), mlp(8, 1)
        self.num_envs = num_envs

    def init_states(self, reset_envs=None):
        if reset_envs is None:
            self.actions, self.recurrent_state = torch.zeros(self.num_envs, 1), torch.zeros(self.num_envs, 8)
        else:
            self.actions[reset_envs], self.recurrent_state[reset_envs] = 0, 0

    def get_actions(self, obs, greedy=False, mask=None):
        self.recurrent_state = self.cell(torch.cat([self.encoder(obs), self.actions], -1), self.recurrent_state)
        choice = torch.distributions.Normal(self.actor(self.recurrent_state).tanh(), 0.1)
        self.actions = choice.mode if greedy else choice.sample()
        return (self.actions,)


class Dreamer(L.LightningModule):
    def __init__(self, player):
        super().__init__()
        self.envs, self.player, self.reward_model = gym.make_vec("Pendulum-v1", 2), player, mlp(9, 1)

    def on_train_start(self):
        self.obs, _ = self.envs.reset(seed=0)
        self.player.init_states()

    def training_step(self, _):
        obs = torch.Tensor(self.obs)
        with torch.no_grad():
            (actions,) = self.player.get_actions(obs)
        self.obs, rewards, terminated, truncated, _ = self.envs.step(actions.numpy())
        latent = self.player.cell(torch.cat([self.player.encoder(obs), actions], -1))
        imagined = self.reward_model(torch.cat([latent, self.player.actor(latent)], -1))
        self.player.init_states((terminated | truncated).nonzero()[0].tolist())
        return (imagined[:, 0] - torch.Tensor(rewards)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


class PlayerWithReset(Player):
    def reset(self):
        self.init_states()


def test_the_player_is_refused_with_both_halves_of_the_fix():
    with pytest.raises(EvalError, match=r"pass `num_envs=2`.* also give it a `reset\(\)`"):
        fit(Dreamer(Player(2)), RLEvalCallback("Pendulum-v1", policy="player"), range(100))


def test_a_player_with_a_reset_plays_as_many_rows_as_it_has_states():
    module = Dreamer(PlayerWithReset(2))
    result = fit(module, RLEvalCallback("Pendulum-v1", policy="player", num_envs=2, num_episodes=EPISODES), range(100))

    def play(env, obs):
        player, action, state = module.player, torch.zeros(1), torch.zeros(8)
        while True:
            state = player.cell(torch.cat([player.encoder(torch.tensor(obs)), action]), state)
            action = player.actor(state).tanh()
            yield (step := env.step(action.numpy()))
            obs = step[0]

    assert_scores(result, plain_loop(lambda: gym.make("Pendulum-v1"), play))
