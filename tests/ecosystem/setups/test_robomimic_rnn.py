"""robomimic's BC-RNN: a plain algorithm object keeps the LSTM's state, and blanks it every ten steps."""

import gymnasium as gym
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rl_eval_callback import RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import demonstrations

HORIZON = 10


def make_env():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
    space = gym.spaces.Dict({"pos": gym.spaces.Box(-1, 1, (2,)), "vel": gym.spaces.Box(-8, 8, (1,))})
    return gym.wrappers.TransformObservation(env, lambda x: {"pos": x[:2], "vel": x[2:]}, space)


class RNNActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.decoder = nn.LSTM(3, 16, num_layers=2, batch_first=True), nn.Linear(16, 1)

    def get_rnn_init_state(self, batch_size):
        return torch.zeros(2, batch_size, 16), torch.zeros(2, batch_size, 16)

    def forward(self, obs_dict, rnn_init_state=None):
        features, state = self.rnn(torch.cat([obs_dict["pos"], obs_dict["vel"]], -1), rnn_init_state)
        return self.decoder(features).tanh(), state


class Algo:
    def __init__(self):
        self.nets = nn.ModuleDict({"policy": RNNActor()})
        self.reset()

    def reset(self):
        self._rnn_hidden_state, self._rnn_counter = None, 0

    def get_action(self, obs_dict, goal_dict=None):
        assert not self.nets.training
        if self._rnn_hidden_state is None or self._rnn_counter % HORIZON == 0:
            self._rnn_hidden_state = self.nets["policy"].get_rnn_init_state(len(obs_dict["pos"]))
        self._rnn_counter += 1
        sequence = {key: value[:, None] for key, value in obs_dict.items()}
        actions, self._rnn_hidden_state = self.nets["policy"](sequence, self._rnn_hidden_state)
        return actions[:, 0]


class BC(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.algo = Algo()
        self.nets = self.algo.nets

    def train_dataloader(self):
        obs, actions = (torch.tensor(column).view(-1, HORIZON, column.shape[-1]) for column in demonstrations()[:2])
        return DataLoader(TensorDataset(obs[..., :2], obs[..., 2:], actions / 2), batch_size=16, shuffle=True)

    def training_step(self, batch):
        pos, vel, actions = batch
        return (self.nets["policy"]({"pos": pos, "vel": vel})[0] - actions).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def test_it_runs_at_once_and_starts_each_episode_blank():
    module = BC()
    result = fit(module, RLEvalCallback(make_env, policy="algo", num_episodes=EPISODES))
    module.eval()

    def play(env, obs):
        def act(obs):
            return module.algo.get_action({key: torch.tensor(value)[None] for key, value in obs.items()})[0].numpy()

        module.algo.reset()
        return acting(act)(env, obs)

    assert_scores(result, plain_loop(make_env, play))
