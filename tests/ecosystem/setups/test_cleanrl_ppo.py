"""CleanRL's continuous PPO: wrappers clip the actions, and normalize and clip the observations and the rewards."""

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, RLEvalCallback
from tests.ecosystem.setups.oracle import EPISODES, acting, assert_checkpoint_scores, assert_scores, fit, plain_loop
from tests.ecosystem.setups.parts import mlp


def make_env(env_id, idx, gamma):
    def thunk():
        env = gym.wrappers.FlattenObservation(gym.make(env_id))
        env = gym.wrappers.ClipAction(gym.wrappers.RecordEpisodeStatistics(env))
        env = gym.wrappers.NormalizeObservation(env)
        env = gym.wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
        env = gym.wrappers.NormalizeReward(env, gamma=gamma)
        return gym.wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))

    return thunk


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor_mean = mlp(11, 1, nn.Tanh), mlp(11, 3, nn.Tanh)
        self.actor_logstd = nn.Parameter(torch.zeros(1, 3))

    def get_action_and_value(self, x, action=None):
        mean = self.actor_mean(x)
        probs = torch.distributions.Normal(mean, self.actor_logstd.expand_as(mean).exp())
        action = probs.sample() if action is None else action
        return action, probs.log_prob(action).sum(1), probs.entropy().sum(1), self.critic(x)


class PPO(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.envs, self.agent = gym.vector.SyncVectorEnv([make_env("Hopper-v5", 0, 0.99)]), Agent()

    def on_train_start(self):
        self.next_obs = torch.Tensor(self.envs.reset(seed=1)[0])

    def training_step(self, _):
        rollout = []
        for _ in range(8):
            with torch.no_grad():
                action, *_ = self.agent.get_action_and_value(self.next_obs)
            following, reward, *_ = self.envs.step(action.cpu().numpy())
            rollout.append((self.next_obs, action, torch.Tensor(reward)))
            self.next_obs = torch.Tensor(following)
        obs, actions, rewards = map(torch.cat, zip(*rollout, strict=True))
        _, log_prob, _, value = self.agent.get_action_and_value(obs, actions)
        advantage = rewards - value[:, 0]
        return (advantage.square() - log_prob * advantage.detach()).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def test_the_bare_id_is_refused_with_both_halves_of_the_fix():
    with pytest.raises(EvalError, match=r"pass the factory .* and name the training env in `normalizer`"):
        fit(PPO(), RLEvalCallback("Hopper-v5", policy="agent.actor_mean"), range(100))


def test_its_factory_and_its_statistics_score_the_raw_reward_also_from_a_checkpoint():
    module, env_kwargs = PPO(), {"env_id": "Hopper-v5", "idx": 0, "gamma": 0.99}
    settings = {"policy": "agent.actor_mean", "normalizer": "envs", "num_episodes": EPISODES}
    result = fit(module, RLEvalCallback(make_env, env_kwargs=env_kwargs, **settings), range(100))
    statistics = module.envs.envs[0].get_wrapper_attr("obs_rms")

    def act(obs):
        normalized = np.clip((obs - statistics.mean) / np.sqrt(statistics.var + 1e-8), -10, 10)
        return module.agent.actor_mean(torch.Tensor(normalized)).clamp(-1, 1).numpy()

    expected = plain_loop(lambda: gym.make("Hopper-v5"), acting(act))
    assert_scores(result, expected)
    assert_checkpoint_scores(module, expected, "--env", f"{__name__}.make_env")


def test_the_whole_agent_is_refused_with_the_network_to_name():
    with pytest.raises(EvalError, match="add 'actor_mean' to its path"):
        fit(PPO(), RLEvalCallback(make_env("Hopper-v5", 0, 0.99), policy="agent", normalizer="envs"), range(100))
