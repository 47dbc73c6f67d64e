"""Small tasks share a batch. Whatever is asked of them, each scores as it does alone."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import Actor, EvalError, evaluate


class Walk(gym.Env):
    """Whole numbers throughout, so that no rounding can differ with the batch."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, stride):
        self.stride = stride

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(50)) + (options or {}).get("shift", 0)
        self.left = int(self.np_random.integers(2, 6)) * self.stride
        return self._seen(), {"action_mask": self._mask()}

    def step(self, action):
        assert self.left
        self.place, self.left = self.place + (int(action) + 1) * self.stride, self.left - 1
        info = {"success": self.place % 2 == 0, "cost": self.place % 5, "action_mask": self._mask()}
        return self._seen(), float(self.place % 7), not self.left, False, info

    def _seen(self):
        return np.array([self.place, self.stride], np.float32)

    def _mask(self):
        return np.arange(3) != self.place % 3


def plain(obs):
    return obs.flatten(1).sum(1).long() % 3


def chunk(obs):
    return (plain(obs)[:, None] + torch.arange(3)) % 3


def recurrent(obs, state):
    state = plain(obs) + (0 if state is None else state)
    return state % 3, state


def masked(obs, action_mask):
    return action_mask.long().argmax(1)


class FollowsItsPast(Actor):
    def act(self, step):
        return (step.action + step.reward.long() + step.time) % 3


CASES = {
    "history and chunks": (chunk, {"n_obs_steps": 2, "n_action_steps": 3}),
    "memory": (recurrent, {}),
    "masks": (masked, {}),
    "an actor": (FollowsItsPast(), {}),
    "a cap and options": (plain, {"max_episode_steps": 5, "reset_options": lambda index: {"shift": index}}),
    "info and functions": (
        plain,
        {"info_keys": {"cost": "sum"}, "episode_metrics": {"far": lambda episode: episode["observation"].max()}},
    ),
}
COUNTS = {1: 2, 2: 5, 3: 3}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "policy_in_workers": False}], ids=["here", "env workers"])
@pytest.mark.parametrize("case", CASES)
def test_each_task_scores_as_it_does_alone(case, workers):
    policy, settings = CASES[case]
    tasks = {str(stride): {"env": partial(Walk, stride), "num_episodes": count} for stride, count in COUNTS.items()}
    together = evaluate(policy, tasks=tasks, **settings, **workers).episodes
    alone = [evaluate(policy, tasks={name: task}, **settings).episodes for name, task in tasks.items()]
    assert together == sum(alone, ())


class Wants(gym.Env):
    """Pays 1 for the action that it wants, on each of 3 steps."""

    observation_space = gym.spaces.Box(0, 9, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, wanted, masks_if=lambda seed: False, tells=None):
        self.wanted, self.masks_if, self.tells = wanted, masks_if, tells
        if tells is not None:
            space = gym.spaces.Text(9) if tells is str else gym.spaces.Discrete(2)
            self.observation_space = gym.spaces.Dict(state=self.observation_space, task=space)

    def reset(self, *, seed=None, options=None):
        self.time, self.masks = 0, self.masks_if(seed)
        self.goal = seed % 2 if self.wanted is None else self.wanted
        return self._seen()

    def step(self, action):
        self.time += 1
        observation, info = self._seen()
        return observation, float(action == self.goal), self.time == 3, False, info

    def _seen(self):
        state = np.array([self.time, self.goal], np.float32)
        info = {"goal": self.goal} | ({"action_mask": np.arange(2) == self.goal} if self.masks else {})
        return state if self.tells is None else {"state": state, "task": self.tells(self.goal)}, info


def first_legal(obs, action_mask=None):
    return torch.zeros(len(obs), dtype=torch.long) if action_mask is None else action_mask.long().argmax(1)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "policy_in_workers": False}], ids=["here", "env workers"])
def test_a_mask_holds_beside_rows_that_have_none(workers):
    tasks = {
        "never": partial(Wants, 0),
        "always": partial(Wants, 1, lambda seed: True),
        "some episodes": partial(Wants, None, lambda seed: seed % 2),
    }
    assert evaluate(first_legal, tasks=tasks, num_episodes=4, **workers).returns.tolist() == [3] * 12


def test_a_mask_holds_beside_rows_of_a_vector_env_that_have_none():
    def zero_only_if_legal(obs, action_mask):
        return (~action_mask[:, 0]).long()

    with closing(gym.vector.AsyncVectorEnv([partial(Wants, None, is_odd)] * 2)) as envs:
        assert evaluate(zero_only_if_legal, envs, num_episodes=2).returns.tolist() == [3, 3]


def is_odd(seed):
    return seed % 2


class ByFirstRow(Actor):
    """Only from its second step on, which no trial call sees."""

    def __init__(self, read):
        self.read = read

    def act(self, step):
        return torch.where(step.time > 0, self.read(step), 0)


def by_first_row(read):
    return lambda obs: torch.where(obs["state"][:, 0] > 0, read(obs), 0)


@pytest.mark.parametrize(
    ("policy", "tells", "last"),
    [
        (ByFirstRow(lambda step: int(step.task[0])), None, 2),
        (ByFirstRow(lambda step: step.info[0]["goal"]), None, 2),
        (by_first_row(lambda obs: int(obs["task"][0])), str, 2),
        (by_first_row(lambda obs: obs["task"][0]), int, 2),
        (lambda obs: obs[0, 1].long().expand(len(obs)), None, 3),
    ],
)
def test_a_policy_that_takes_the_first_rows_task_for_all_gets_one_task_at_a_time(policy, tells, last):
    tasks = {str(wanted): partial(Wants, wanted, tells=tells) for wanted in (0, 1)}
    assert evaluate(policy, tasks=tasks, num_episodes=6).returns.tolist() == [3] * 6 + [last] * 6


@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("tells", [str, int])
def test_taking_one_rows_instruction_for_all_is_refused_where_episodes_differ_in_it(tells, row):
    def policy(obs):
        return torch.full((len(obs["state"]),), int(obs["task"][row]))

    with pytest.raises(EvalError, match="row_mixing"):
        evaluate(policy, partial(Wants, None, tells=tells), num_episodes=6)
