"""sheeprl's PPO: a player with tied weights acts on a dict, and gives a tuple with one tensor for each action head."""

import copy

import gymnasium as gym
import lightning as L
import pytest
import torch
from torch import nn
from torch.distributions import Normal, OneHotCategorical

from rl_eval_callback import RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import mlp


def make_env(env_id):
    env = gym.make(env_id)
    space = gym.spaces.Dict({"state": env.observation_space})
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TransformObservation(env, lambda x: {"state": x}, space))


class Player(nn.Module):
    def __init__(self, inputs, is_continuous):
        super().__init__()
        self.encoder, self.critic, self.is_continuous = mlp(inputs, 16, nn.Tanh), nn.Linear(16, 1), is_continuous
        self.heads = nn.ModuleList([nn.Linear(16, 2)])

    def distributions(self, features):
        outputs = [head(features) for head in self.heads]
        if self.is_continuous:
            mean, log_std = outputs[0].chunk(2, -1)
            return [torch.distributions.Independent(Normal(mean, log_std.exp()), 1)]
        return [OneHotCategorical(logits=logits) for logits in outputs]

    def forward(self, obs):
        features = self.encoder(obs["state"])
        heads = self.distributions(features)
        actions = tuple(head.sample() for head in heads)
        return actions, heads[0].log_prob(actions[0]), self.critic(features)

    def get_actions(self, obs, greedy=False):
        return tuple(head.mode if greedy else head.sample() for head in self.distributions(self.encoder(obs["state"])))


class PPO(L.LightningModule):
    def __init__(self, env_id):
        super().__init__()
        self.envs = gym.vector.SyncVectorEnv([lambda: make_env(env_id)] * 4)
        is_continuous = isinstance(self.envs.single_action_space, gym.spaces.Box)
        self.agent = Player(*self.envs.single_observation_space["state"].shape, is_continuous)
        self.player = copy.deepcopy(self.agent)
        for weight, tied in zip(self.agent.parameters(), self.player.parameters(), strict=True):
            tied.data = weight.data
        self.obs, _ = self.envs.reset(seed=0)

    def training_step(self, _):
        obs = {key: torch.from_numpy(value.copy()).float() for key, value in self.obs.items()}
        with torch.inference_mode():
            actions, _, _ = self.player(obs)
            played = torch.stack(actions if self.player.is_continuous else [x.argmax(-1) for x in actions], -1)
        self.obs, rewards, *_ = self.envs.step(played.cpu().numpy().reshape(self.envs.action_space.shape))
        features = self.agent.encoder(obs["state"])
        advantage = torch.Tensor(rewards) - self.agent.critic(features)[:, 0]
        log_prob = self.agent.distributions(features)[0].log_prob(actions[0].clone())
        return (advantage.square() - log_prob * advantage.detach()).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.agent.parameters(), 3e-3)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_it_runs_at_once_and_plays_greedily(env_id):
    module = PPO(env_id)
    evaluation = RLEvalCallback(make_env, env_kwargs={"env_id": env_id}, policy="player", num_episodes=EPISODES)
    result = fit(module, evaluation, range(100))

    def act(obs):
        output = module.agent.heads[0](module.agent.encoder(torch.tensor(obs)))
        return output[:1].numpy() if module.agent.is_continuous else output.argmax().item()

    assert_scores(result, plain_loop(lambda: gym.make(env_id), acting(act)))
