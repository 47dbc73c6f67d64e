"""The explicit contract: `Actor` and `Step`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import Actor, EvalError, Evaluator, Step, evaluate
from tests.fakes import MODES, SEED, Corridor, Opaque, Spaces, Spy, TensorCorridor, records, sync
from tests.remembering import EPISODES, ROWS, Digits, close_to, played
from tests.training import Climber, callback, fit


class Watcher(Actor):
    def __init__(self, action):
        self.spy, self.action = Spy(), action

    def reset(self):
        self.spy("reset")

    def act(self, step):
        self.spy(step)
        return self.action(step)

    def last_round(self):
        seen = self.spy.seen
        return seen[len(seen) - seen[::-1].index("reset") :]


def by_time(step):
    return (step.time + 1) % 2


def corridor():
    return Corridor((3,), info=lambda t, length: {"t": t}, reset_info={"t": 0})


def whole(mode):
    return Opaque(sync(corridor, 2, mode))


@pytest.mark.parametrize("env", [corridor, TensorCorridor, *(partial(whole, mode) for mode in MODES)])
def test_an_actor_is_given_each_field_of_the_step(env):
    actor = Watcher(by_time)
    evaluate(actor, env, num_episodes=4, num_envs=2)
    steps = actor.last_round()
    assert [type(step) for step in steps] == [Step] * 3
    assert [step.observation.tolist() for step in steps] == [[[t, 3]] * 2 for t in range(3)]
    assert [step.action.tolist() for step in steps] == [[0, 0], [1, 1], [0, 0]]
    assert [step.reward.tolist() for step in steps] == [[0, 0], [1, 1], [1, 1]]
    assert [step.time.tolist() for step in steps] == [[0, 0], [1, 1], [2, 2]]
    assert [list(step.task) for step in steps] == [[None, None]] * 3
    assert {(step.action.dtype, step.reward.dtype, step.time.dtype) for step in steps} == {
        (torch.int64, torch.float32, torch.int64)
    }


def test_info_is_one_dict_for_each_single_env_or_a_batched_envs_own():
    actor = Watcher(by_time)
    evaluate(actor, corridor, num_episodes=4, num_envs=2)
    assert [step.info for step in actor.last_round()] == [[{"t": t}] * 2 for t in range(3)]
    evaluate(actor, partial(whole, MODES[0]), num_episodes=4)
    assert [step.info["t"].tolist() for step in actor.last_round()] == [[t, t] for t in range(3)]


def test_an_unbatched_actor_gets_a_step_without_the_batch_axis():
    actor = Watcher(by_time)
    evaluate(actor, corridor, num_episodes=2, batched=False)
    fields = [(s.observation.tolist(), s.action.tolist(), s.reward.tolist(), s.info) for s in actor.last_round()]
    assert fields == [([0, 3], 0, 0, {"t": 0}), ([1, 3], 1, 1, {"t": 1}), ([2, 3], 0, 1, {"t": 2})]


def test_the_observation_is_normalized_and_the_action_is_the_one_that_the_env_took():
    actor = Watcher(lambda step: torch.full((2, 1), 5.0))
    env = partial(Spaces, gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(3, 3, (1,)))
    evaluate(actor, env, num_episodes=2, normalizer=lambda obs: obs * 2, clip_actions=True)
    steps = actor.last_round()
    assert [(step.observation[0].item(), step.action[0].item()) for step in steps] == [(6, 0), (6, 1), (6, 1)]


def test_a_dict_action_comes_back_as_a_dict():
    actor = Watcher(lambda step: {"arm": torch.ones(2, 2) / 2, "grip": torch.ones(2, dtype=torch.int64)})
    space = gym.spaces.Dict(arm=gym.spaces.Box(-1, 1, (2,)), grip=gym.spaces.Discrete(2))
    evaluate(actor, partial(Spaces, space), num_episodes=2)
    actions = [{key: value[0].tolist() for key, value in step.action.items()} for step in actor.last_round()]
    assert actions[:2] == [{"arm": [0, 0], "grip": 0}, {"arm": [0.5, 0.5], "grip": 1}]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.time, self.head = nn.Linear(4, 8), nn.Embedding(9, 8), nn.Linear(8, 1)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5, batch_first=True)

    def forward(self, tokens, times):
        return self.head(self.block(self.embed(tokens) + self.time(times))[:, -1])


class DecisionTransformer(Actor):
    def __init__(self, model, target=10.0):
        self.model, self.target = model, target

    def reset(self):
        self.to_go, self.tokens, self.times = self.target, [], []

    def act(self, step):
        self.to_go = self.to_go - step.reward[:, None]
        self.tokens.append(torch.cat([self.to_go, step.observation, step.action], 1))
        self.times.append(step.time)
        return self.model(torch.stack(self.tokens[-3:], 1), torch.stack(self.times[-3:], 1))


@torch.no_grad()
def transformers_own_loop(model):
    model.eval()
    found = []
    for index in range(EPISODES):
        env, tokens, total, action, done = Digits(), [], 0.0, 0.0, False
        observation, _ = env.reset(seed=SEED + index)
        while not done:
            tokens.append([10.0 - total, *observation.tolist(), action])
            action = model(torch.tensor([tokens[-3:]]), torch.arange(len(tokens))[None, -3:]).item()
            observation, reward, done, *_ = env.step([action])
            total += reward
        found.append((total, len(tokens)))
    model.train()
    return found


@pytest.mark.parametrize("settings", [{}, {"num_envs": 1}, {"num_workers": 1}, {"deterministic": False}])
def test_a_decision_transformer_scores_as_in_its_own_loop(settings):
    actor = DecisionTransformer(Transformer())
    assert played(actor, **settings) == close_to(transformers_own_loop(actor.model))
    assert vars(actor).keys() == {"model", "target"}
    assert actor.model.training


def test_an_actor_is_scored_during_training():
    module = Climber()
    module.model = Transformer()
    expected = np.mean([reward for reward, _ in transformers_own_loop(module.model)])
    scored = callback(Digits, policy=lambda module: DecisionTransformer(module.model), num_episodes=EPISODES)
    scores = fit(module, scored, max_steps=1).logger.column("eval/avg_reward")
    assert scores == pytest.approx([expected] * 2, rel=1e-4)


def test_an_actor_may_be_a_module_and_return_a_distribution():
    class Gaussian(nn.Module, Actor):
        def act(self, step):
            return torch.distributions.Normal(torch.ones_like(step.action), 1)

    assert played(Gaussian()) == [(15, 5), (21, 6), (28, 7), (36, 8), (15, 5)]


def test_an_actor_may_write_to_the_step_that_it_is_given():
    class Overwrites(Actor):
        def act(self, step):
            for field in (step.observation, step.action, step.reward, step.time):
                field.zero_()
            return step.action + 1

    assert played(Overwrites(), max_episode_steps=6) == [(15, 5), (21, 6), (21, 6), (21, 6), (15, 5)]


def test_an_actor_whose_reset_forgets_something_is_refused():
    class Forgetful(DecisionTransformer):
        def reset(self):
            self.to_go, self.tokens, self.times = getattr(self, "to_go", self.target), [], []

        def act(self, step):
            self.to_go = self.to_go - step.observation[:, :1]
            return super().act(step)

    with pytest.raises(EvalError, match=r"keeps state between calls in .*`policy\.to_go`"):
        played(Forgetful(Transformer()))


def test_an_actors_error_keeps_its_cause():
    with Evaluator(corridor) as evaluator, pytest.raises(EvalError, match=r"Watcher\.act\(step\)") as caught:
        evaluator.evaluate(Watcher(lambda step: 1 / 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_row_that_has_finished_idles_until_the_round_is_over():
    actor = Watcher(by_time)
    result = evaluate(actor, partial(Corridor, (1, 4, 2)), num_episodes=ROWS, num_envs=ROWS, seed=0)
    assert records(result) == [(1, 1), (4, 4), (2, 2)]
    assert [len(step.observation) for step in actor.last_round()] == [ROWS] * 4
