"""Statistics that processors hold by key, as `stats[key]["mean"]`, must be applied by the policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError
from tests.fakes import SEED
from tests.training import Climber, callback, fit

STATE, STEPS = "observation.state", 10


class Preprocessor:
    def __init__(self, stats, names):
        self.stats, (self.centre, self.spread) = stats, names

    def __call__(self, obs):
        return (obs - self.stats[STATE][self.centre]) / self.stats[STATE][self.spread]


class Postprocessor(Preprocessor):
    def __call__(self, action):
        return action * self.stats["action"][self.spread] + self.stats["action"][self.centre]


class Imitates(Climber):
    def __init__(self, names=("mean", "std"), state=([0.5, 0.1, -2], [0.3, 0.3, 3]), action=([1], [0.9])):
        super().__init__()
        pairs = {STATE: state, "action": action}
        stats = {key: dict(zip(names, torch.tensor(pair).float(), strict=True)) for key, pair in pairs.items()}
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())
        self.preprocessor, self.postprocessor = Preprocessor(stats, names), Postprocessor(stats, names)

    def act(self, obs):
        return self.postprocessor(self.net(self.preprocessor(obs)))

    def by_hand(self, obs):
        state, action = self.preprocessor.stats.values()
        return self.net((obs - state["mean"]) / state["std"]) * action["std"] + action["mean"]

    def without_preprocessor(self, obs):
        return self.postprocessor(self.net(obs))

    def without_postprocessor(self, obs):
        return self.net(self.preprocessor(obs))


def assert_plain_loops_score(module, policy, **settings):
    scorer = callback("Pendulum-v1", policy=policy, num_episodes=1, max_episode_steps=STEPS, **settings)
    fit(module, scorer, max_steps=1)
    env, rewards = gym.make("Pendulum-v1"), []
    observation, _ = env.reset(seed=SEED)
    for _ in range(STEPS):
        observation, reward, *_ = env.step(module.act(torch.tensor(observation)).detach().numpy())
        rewards.append(reward)
    assert scorer.result.metrics["avg_reward"] == pytest.approx(np.sum(rewards), rel=1e-5)


@pytest.mark.parametrize("names", [("mean", "std"), ("min", "max")])
@pytest.mark.parametrize(
    ("policy", "key"), [("net", STATE), ("without_preprocessor", STATE), ("without_postprocessor", "action")]
)
def test_a_processor_that_is_left_out_is_refused_and_a_method_that_calls_both_is_scored(names, policy, key):
    with pytest.raises(EvalError, match=f"statistics of '{key}'.*Write a method.*unused_normalizer") as refusal:
        assert_plain_loops_score(Imitates(names), policy)
    assert len(str(refusal.value)) < 400
    assert_plain_loops_score(Imitates(names), "act")


def test_the_policy_may_apply_their_statistics_itself():
    assert_plain_loops_score(Imitates(), "by_hand")


def test_the_preprocessor_may_be_the_normalizer():
    assert_plain_loops_score(Imitates(), "without_preprocessor", normalizer="preprocessor")


def test_statistics_that_change_nothing_need_not_be_applied():
    assert_plain_loops_score(Imitates(state=([0] * 3, [1] * 3), action=([0], [1])), "net")


def test_a_worker_refuses_too():
    with pytest.raises(EvalError, match="does not apply the statistics of 'action'"):
        assert_plain_loops_score(Imitates(), "without_postprocessor", num_workers=1)
