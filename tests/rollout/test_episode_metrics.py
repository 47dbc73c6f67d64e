"""`episode_metrics` and `success`."""

import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import MODES, Corridor, Echo, Opaque, Spy, TensorCorridor, identity, mlp, sync, zeros
from tests.training import Climber, callback, fit


def report(t, length):
    return {"left": length - t, "nested": {"twice": 2.0 * t}, "name": "corridor"} | ({"cost": 5.0} if t == 2 else {})


CORRIDOR = partial(Corridor, (2, 4, 3), report)
ENVS = [CORRIDOR, *(partial(lambda mode: Opaque(sync(CORRIDOR, mode=mode)), mode) for mode in MODES)]


@pytest.mark.parametrize("env", ENVS)
def test_a_function_sees_each_scored_episode_once_and_whole(env):
    spy = Spy()
    evaluate(zeros, env, num_episodes=3, num_envs=2, seed=0, episode_metrics={"seen": spy})
    assert sorted(len(episode) for episode in spy.seen) == [2, 3, 4]
    episode = max(spy.seen, key=len)
    assert episode["observation"].tolist() == [[0, 4], [1, 4], [2, 4], [3, 4]]
    assert (episode["action"].tolist(), episode["reward"].tolist()) == ([0] * 4, [1] * 4)
    assert episode["info", "left"].tolist() == episode["left"].tolist() == [3, 2, 1, 0]
    assert (episode["info", "nested", "twice"].tolist(), episode["cost"].tolist()) == ([2, 4, 6, 8], [0, 5, 0, 0])
    assert "name" not in episode["info"]


def test_a_tensor_envs_episodes_are_recorded_as_any_others():
    env = partial(TensorCorridor, lengths=(2, 4), info=lambda t, length: {"left": length - t})
    metrics = {"first": lambda episode: episode["left"][0], "last": lambda episode: episode["observation"][-1, 0]}
    result = evaluate(zeros, env, num_episodes=2, seed=0, episode_metrics=metrics)
    assert [each.info for each in result.episodes] == [{"first": 1, "last": 1}, {"first": 3, "last": 3}]


def discounted(episode):
    return (episode["reward"] * 0.5 ** torch.arange(len(episode))).sum()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_values_are_averaged_and_none_does_not_count(num_workers):
    metrics = {
        "discounted": "tests.rollout.test_episode_metrics:discounted",
        "long": lambda each: len(each) // 3 or None,
    }
    result = evaluate(zeros, CORRIDOR, num_episodes=3, seed=0, episode_metrics=metrics, num_workers=num_workers)
    assert result.metrics["metrics/discounted"] == (1.5 + 1.875 + 1.75) / 3
    assert result.metrics["metrics/long"] == 1


class WithCritic(Climber):
    def __init__(self):
        super().__init__()
        self.critic = nn.Dropout(0.9)

    def bias(self, episode):
        return self.critic(self.actor(episode["observation"]))[0] * 3 - episode["reward"].sum()


@pytest.mark.parametrize("background", [False, True])
def test_a_function_uses_the_other_networks_as_of_the_same_weights(background):
    module = WithCritic()
    metrics = {"by_name": "bias", "by_closure": lambda episode: module.bias(episode)}
    evaluation = callback(policy="actor", every_n_steps=2, episode_metrics=metrics, background=background)
    logger = fit(module, evaluation, max_steps=4).logger
    assert logger.column("eval/metrics/by_name") == logger.column("eval/metrics/by_closure") == [0, 4, 8]


def test_a_function_that_draws_or_updates_changes_no_score():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, episode):
            self.calls += 1
            return self.calls + torch.rand(()) * 0

    net, counter = mlp(4, 2), Counter()
    play = partial(evaluate, lambda obs: torch.distributions.Categorical(logits=net(obs)), "CartPole-v1")
    measured = play(deterministic=False, episode_metrics={"calls": counter})
    assert measured.returns.tolist() == play(deterministic=False).returns.tolist()
    assert (measured.metrics["metrics/calls"], counter.calls) == (1, 0)


class Film(gym.Env):
    """200 frames of 48 KB."""

    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (128, 128, 3), np.uint8), state=gym.spaces.Box(0, 255, (1,))
    )
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = seed % 2
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 200, False, {}

    def observe(self):
        return {"image": np.full((128, 128, 3), self.t, np.uint8), "state": np.array([self.t], np.float32)}


def peak_and_value(function, episodes):
    with Evaluator(Film, num_episodes=episodes, num_envs=2, episode_metrics={"value": function}) as evaluator:
        evaluator.evaluate(lambda obs: zeros(obs["state"]))
        tracemalloc.start()
        try:
            value = evaluator.evaluate(lambda obs: zeros(obs["state"])).metrics["metrics/value"]
            return tracemalloc.get_traced_memory()[1] / 2**20, value
        finally:
            tracemalloc.stop()


def test_images_are_kept_only_if_they_are_read_and_only_for_the_rows_in_play():
    def last_pixel(episode):
        try:
            return episode["observation", "image"][-1, 0, 0, 0]
        except Exception:
            return -1

    unread, read = peak_and_value(lambda each: each["observation", "state"][-1], 4), peak_and_value(last_pixel, 12)
    assert unread[1] == read[1] == 199
    assert unread[0] < 3  # One episode's images are 9.4 MB.
    assert read[0] < 5 * 9.4


def criteria(t, length):
    return {"is_success": {"grasp": t >= 2, "task": t == 3}, "done_well": t == 4}


def sub_steps(t, length):
    return {"is_success": np.array([False, t == 3][: 1 if t == 4 else 2])}


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: lambda: Opaque(sync(env))])
def test_success_is_read_from_a_dotted_key(wrap):
    env = wrap(partial(Corridor, (2, 4, 3), criteria))
    with pytest.raises(EvalError, match="Say where success is in `success`"):
        evaluate(zeros, env)
    result = evaluate(zeros, env, num_episodes=3, seed=0, success="is_success.task")
    assert [(each.success, each.success_once) for each in result.episodes] == [(0, 0), (0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("success", "expected"),
    [
        (lambda episode: episode["info"]["is_success"][-1].any(), [(0, 0), (0, 0), (1, 1)]),
        (lambda episode: episode["info"]["is_success"].any(-1), [(0, 0), (0, 1), (1, 1)]),
    ],
)
def test_success_may_be_a_function_of_the_episode_or_of_each_step(success, expected):
    result = evaluate(zeros, partial(Corridor, (2, 4, 3), sub_steps), num_episodes=3, seed=0, success=success)
    assert [(each.success, each.success_once) for each in result.episodes] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"success": lambda episode: 0.4}, "`success` must give true or false"),
        ({"success": "done_wel"}, "`success` names 'done_wel'.*'done_well'"),
        ({"success": "is_success"}, "Say where success is in `success`"),
        ({"success": 3}, "`success` must be a key"),
        ({"episode_metrics": [len]}, "`episode_metrics` must map names"),
        ({"episode_metrics": {"a": "nowhere"}}, r"`episode_metrics\['a'\]` must be a function"),
        ({"episode_metrics": {"a": len}, "info_keys": ["a"]}, "both name 'a'"),
        ({"episode_metrics": {"a": lambda episode: episode["reward"]}}, r"\['a'\]` must give one number"),
        ({"episode_metrics": {"a": lambda episode: "high"}}, r"\['a'\]` must give a number"),
        ({"episode_metrics": {"a": lambda episode: episode["rewards"]}}, r"\['a'\]` raised KeyError.*has observation"),
    ],
)
def test_a_wrong_value_is_named(settings, message):
    with pytest.raises(EvalError, match=message):
        evaluate(zeros, partial(Corridor, info=criteria), **{"success": "done_well", **settings})


def test_the_reward_is_the_one_that_is_scored():
    def env():
        return gym.wrappers.ClipReward(Echo(3.0, 2), -1, 1)

    metrics = evaluate(identity, env, episode_metrics={"top": lambda episode: episode["reward"].max()}).metrics
    assert (metrics["metrics/top"], metrics["avg_reward"]) == (3, 6)
