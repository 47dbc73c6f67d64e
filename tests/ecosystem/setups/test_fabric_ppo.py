"""Fabric's PPO example: no Trainer. `forward` and `get_action` both sample, and `get_greedy_action` does not."""

import gymnasium as gym
import lightning as L
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, Evaluator
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_scores, plain_loop
from tests.ecosystem.setups.parts import mlp


def make_env():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", render_mode="rgb_array"))


class Agent(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(4, 2, nn.Tanh), mlp(4, 1, nn.Tanh)

    def get_action(self, x, action=None):
        choice = torch.distributions.Categorical(logits=self.actor(x))
        action = choice.sample() if action is None else action
        return action, choice.log_prob(action), choice.entropy()

    def get_greedy_action(self, x):
        return self.actor(x).softmax(-1).argmax(-1)

    def forward(self, x, action=None):
        return *self.get_action(x, action), self.critic(x)


def trained():
    fabric, envs, agent = L.Fabric(accelerator="cpu"), gym.vector.SyncVectorEnv([make_env] * 4), Agent()
    agent, optimizer = fabric.setup(agent, torch.optim.Adam(agent.parameters(), 1e-2))
    observation, _ = envs.reset(seed=0)
    for _ in range(40):
        action, log_prob, _, value = agent(torch.tensor(observation))
        observation, *_ = envs.step(action.numpy())
        advantage = -torch.tensor(observation[:, 2:].sum(1)).abs() - value[:, 0]
        optimizer.zero_grad()
        fabric.backward((advantage.square() - log_prob * advantage.detach()).mean())
        optimizer.step()
    return agent


def test_the_agent_is_refused_since_it_samples_and_its_greedy_method_works():
    agent = trained()
    with Evaluator(make_env, num_episodes=EPISODES) as evaluator:
        with pytest.raises(EvalError, match=r"samples its actions\. Name its deterministic method in `policy`"):
            evaluator.evaluate(agent)
        result = evaluator.evaluate(agent.get_greedy_action)
    assert_scores(result, plain_loop(make_env, acting(lambda obs: agent.actor(torch.tensor(obs)).argmax().item())))
