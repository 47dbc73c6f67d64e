"""What every kind of policy must do, and then what is particular to each library's."""

import copy
from contextlib import ExitStack
from functools import cache, partial

import gymnasium as gym
import pytest
import torch
from rsl_rl.models import RNNModel
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    InitTracker,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import LSTMModule

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.clocks import Clock, use_clock
from tests.ecosystem.oracles import assert_close, torchrl_loop
from tests.ecosystem.policies import ENVS, KINDS, rsl_rl, with_memory
from tests.ecosystem.stand_ins import IsaacLike, RslRlWrapper, point_loop
from tests.fakes import SEED, Spaces, records

SETTINGS = {"num_episodes": 7, "num_envs": 3}
SAMPLERS = {name: kind for name, kind in KINDS.items() if kind.samples}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(scope="module")
def worker_for():
    with ExitStack() as stack:
        yield cache(lambda env: stack.enter_context(Evaluator(ENVS[env], num_workers=1, **SETTINGS)))


@every_kind
def test_scores_are_the_plain_loops(kind):
    policy = kind.policy()
    assert_close(records(evaluate(policy, ENVS[kind.env], **SETTINGS)), kind.plain_loop(policy, 7))


@every_kind
def test_a_policy_that_counts_as_costly_gives_the_same_bits(kind, monkeypatch):
    policy = kind.policy()
    expected = records(evaluate(policy, ENVS[kind.env], **SETTINGS))
    use_clock(monkeypatch, Clock(tick=1), "rollout.speed")
    with Evaluator(ENVS[kind.env], **SETTINGS) as evaluator:
        assert [records(evaluator.evaluate(policy)) for _ in range(2)] == [expected] * 2


@every_kind
def test_a_worker_gives_the_same_bits(kind, worker_for):
    policy = kind.policy()
    assert records(worker_for(kind.env).evaluate(policy)) == records(evaluate(policy, ENVS[kind.env], **SETTINGS))


@every_kind
def test_an_evaluation_leaves_the_weights_the_modes_and_the_generator_as_they_were(kind):
    policy = kind.policy()
    module = getattr(policy, "policy", policy).train()
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    evaluate(policy, ENVS[kind.env], **SETTINGS)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(each.training for each in module.modules())
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("kind", SAMPLERS.values(), ids=SAMPLERS)
def test_sampling_differs_from_the_mode_and_repeats(kind):
    play = partial(evaluate, kind.policy(), ENVS[kind.env], **SETTINGS)
    assert records(play(deterministic=False)) == records(play(deterministic=False)) != records(play())


def test_sb3s_predict_may_be_named_and_evaluation_leaves_learning_alone():
    def learn(between):
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0).learn(64)
        between(model)
        return model.learn(64, reset_num_timesteps=False).policy.state_dict()

    evaluated = learn(lambda model: evaluate(model.predict, "CartPole-v1", deterministic=False, **SETTINGS))
    torch.testing.assert_close(evaluated, learn(lambda model: None), rtol=0, atol=0)


def test_an_sb3_models_own_env_is_refused():
    model = KINDS["sb3 ppo"].policy()
    with pytest.raises(EvalError, match="is the training env"):
        evaluate(model, model.env)


def test_masks_reach_sb3_through_its_own_vec_env():
    kind = KINDS["sb3 maskable"]
    model = kind.policy()
    assert records(evaluate(model, kind.policy().env, num_episodes=4)) == kind.plain_loop(model, 4)


def test_a_collectors_exploration_does_not_reach_the_evaluation():
    kind = KINDS["torchrl epsilon greedy"]
    policy = kind.policy()
    with set_exploration_type(ExplorationType.RANDOM):
        assert records(evaluate(policy, ENVS[kind.env], **SETTINGS)) == kind.plain_loop(policy, 7)


def test_a_torchrl_lstm_plays_its_own_env_as_rollout_does():
    policy = with_memory(LSTMModule, None)
    policy.append(TensorDictModule(lambda action: action[..., :1] * 9, ["action"], ["action"]))

    def make():
        primer = policy[0].make_tensordict_primer()
        return TransformedEnv(GymEnv("Pendulum-v1"), Compose(InitTracker(), StepCounter(15), primer))

    assert_close(records(evaluate(policy, make, num_episodes=3)), torchrl_loop(make, policy, 3))


def test_rsl_rl_plays_its_own_env_and_trainings_hidden_state_survives():
    model = rsl_rl(RNNModel, rnn_hidden_dim=8)(size=1, actions=1)
    with torch.inference_mode():
        model(TensorDict(policy=torch.randn(5, 1), batch_size=[5]))
    hidden = model.get_hidden_state()
    before = [part.clone() for part in hidden]
    result = evaluate(model, RslRlWrapper(IsaacLike(3)), num_episodes=5)
    assert model.get_hidden_state() is hidden
    assert all(map(torch.equal, hidden, before))

    def blank_model():
        model.reset()
        return lambda observations: model(TensorDict(observations, [3]))

    assert records(result) == point_loop(blank_model, 5, 3, SEED)


REFUSED = {
    "has only Q-values": lambda: evaluate(KINDS["sb3 dqn"].policy(), ENVS["discrete"], deterministic=False),
    "needs 'action_masks'": lambda: evaluate(MaskablePPO("MlpPolicy", "CartPole-v1"), "CartPole-v1"),
    "needs 'action_mask'": lambda: evaluate(KINDS["torchrl masked"].policy(), Spaces(gym.spaces.Discrete(4))),
    "recurrent mode": lambda: evaluate(with_memory(LSTMModule, None, default_recurrent_mode=True), ENVS["box"]),
    "reads the keys": lambda: evaluate(TensorDictModule(torch.add, ["a", "b"], ["action"]), ENVS["box"]),
    "none is 'action'": lambda: evaluate(KINDS["torchrl tanh normal"].policy()[0], ENVS["box"]),
    "observation groups": lambda: evaluate(
        KINDS["rsl_rl mlp"].policy(), Spaces(observation_space=gym.spaces.Dict(state=gym.spaces.Box(-1, 1, (3,))))
    ),
}


@pytest.mark.parametrize(("message", "attempt"), REFUSED.items(), ids=REFUSED)
def test_what_cannot_be_read_off_the_policy_is_refused(message, attempt):
    with pytest.raises(EvalError, match=message):
        attempt()
