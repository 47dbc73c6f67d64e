"""d3rlpy's algorithms, held to its own evaluation."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from d3rlpy import algos
from d3rlpy.metrics import evaluate_qlearning_with_environment, evaluate_transformer_with_environment
from d3rlpy.preprocessing import MinMaxActionScaler, StandardObservationScaler

from rl_eval_callback import Actor, evaluate
from tests.ecosystem.oracles import assert_close
from tests.fakes import SEED
from tests.training import Climber, callback, fit

EPISODES, STEPS = 4, 30


class CountsSeeds(gym.Wrapper):
    """d3rlpy's evaluation resets without a seed."""

    def __init__(self, env_id):
        super().__init__(gym.make(env_id, max_episode_steps=STEPS))
        self.seeds = itertools.count(SEED)

    def reset(self):
        return self.env.reset(seed=next(self.seeds))


def own_returns(evaluation, policy, env_id):
    env = CountsSeeds(env_id)
    return [evaluation(policy, env, n_trials=1) for _ in range(EPISODES)]


def built(config, env_id):
    algo = config.create()
    algo.build_with_env(gym.make(env_id))
    return algo


SCALERS = {
    "observation_scaler": StandardObservationScaler(mean=np.array([0.5, 0.0, -1.0]), std=np.array([0.1, 0.1, 2.0])),
    "action_scaler": MinMaxActionScaler(minimum=np.array([-2.0]), maximum=np.array([2.0])),
}


@pytest.mark.parametrize("form", [lambda algo: algo, lambda algo: algo.predict], ids=["algo", "predict"])
@pytest.mark.parametrize(
    ("config", "env_id"),
    [(algos.IQLConfig(**SCALERS), "Pendulum-v1"), (algos.DiscreteCQLConfig(), "CartPole-v1")],
    ids=["iql", "cql"],
)
def test_predict_scores_as_in_its_own_evaluation(config, env_id, form):
    algo = built(config, env_id)
    result = evaluate(form(algo), env_id, num_episodes=EPISODES, max_episode_steps=STEPS)
    assert_close(result.returns, own_returns(evaluate_qlearning_with_environment, algo, env_id))


def test_the_callback_sees_that_predict_applies_its_scaler():
    module = Climber()
    module.algo = built(algos.IQLConfig(**SCALERS), "Pendulum-v1")
    expected = own_returns(evaluate_qlearning_with_environment, module.algo, "Pendulum-v1")
    evaluation = callback("Pendulum-v1", policy="algo", num_episodes=EPISODES, max_episode_steps=STEPS)
    fit(module, evaluation, max_steps=1)
    assert_close(evaluation.result.returns, expected)


class DecisionTransformer(Actor):
    def __init__(self, algo, target_return):
        self.context = algo.as_stateful_wrapper(target_return)

    def reset(self):
        self.context.reset()

    def act(self, step):
        return self.context.predict(step.observation.numpy(), float(step.reward))


def test_the_decision_transformer_is_told_each_reward():
    algo = built(algos.DecisionTransformerConfig(context_size=5, num_layers=1, **SCALERS), "Pendulum-v1")
    actor = DecisionTransformer(algo, target_return=50)
    result = evaluate(actor, "Pendulum-v1", batched=False, num_episodes=EPISODES, max_episode_steps=STEPS)
    expected = own_returns(evaluate_transformer_with_environment, algo.as_stateful_wrapper(50), "Pendulum-v1")
    # Untrained, it minds the rewards little: without them the returns move by less than 1e-4.
    np.testing.assert_allclose(result.returns, expected, rtol=1e-6)
