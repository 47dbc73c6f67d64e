"""Whatever an env and its wrappers do, and whatever they are called, we give the plain loop's score or refuse."""

from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rl_eval_callback import EvalError, Evaluator
from tests.fakes import SEED, Opaque, records, sync


class Generated(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, starts, wear, period):
        self.starts, self.wear, self.period = starts, wear, period
        self.own, self.counts = np.random.default_rng(5), {"resets": 0, "steps": 0, None: 0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = {
            "seed": self.np_random.random,
            "fixed": lambda: 0.75,
            "generator": lambda: self.own.random(),
            "counter": lambda: self.counts["resets"] % 3 / 3,
            "counter-and-seed": lambda: (self.counts["resets"] % 2 + self.np_random.random()) / 2,
        }[self.starts]()
        self.level, self.t = self.counts[self.wear] // self.period, 0
        self.counts["resets"] += 1
        return np.array([self.start, 0]), {}

    def step(self, action):
        self.t += 1
        self.counts["steps"] += 1
        reward = 1 + self.start + action * self.t - self.level / 8
        return np.array([self.start, self.t]), reward, self.t >= 2 + 4 * self.start, False, {}


def passes(self, action):
    return self.env.step(action)


def doubles_reward(self, action):
    observation, reward, *rest = self.env.step(action)
    return observation, 2 * reward, *rest


def shifts_observation(self, action):
    observation, *rest = self.env.step(action)
    return observation + 0.5, *rest


def flips_action(self, action):
    return self.env.step(1 - action)


def ends_early(self, action):
    observation, reward, terminated, *rest = self.env.step(action)
    return observation, reward, terminated or observation[1] >= 3, *rest


def loses_lives(self, action):
    self.observation, reward, terminated, truncated, info = self.env.step(action)
    self.goes_on = not (terminated or truncated)
    return self.observation, reward, True, truncated, info


def next_life(self, **keywords):
    return (self.observation, {}) if vars(self).get("goes_on") else self.env.reset(**keywords)


def shifted_start(self, **keywords):
    observation, info = self.env.reset(**keywords)
    return observation + 0.5, info


@dataclass
class Layer:
    name: str
    base: type
    step: object

    def __call__(self, env):
        reset = {loses_lives: next_life, shifts_observation: shifted_start}.get(self.step, gym.Wrapper.reset)
        return type(self.name, (self.base,), {"step": self.step, "reset": reset})(env)


STATISTICS, CLIPPER = wrappers.RecordEpisodeStatistics, partial(wrappers.ClipReward, min_reward=0, max_reward=1)
NAMES = ["Plain", "NormalizeReward", "ClipReward", "Monitor", "RecordEpisodeStatistics", "EpisodicLifeEnv", "TimeLimit"]
BASES = [gym.Wrapper, gym.RewardWrapper, gym.ObservationWrapper, gym.ActionWrapper]
STEPS = [passes, doubles_reward, shifts_observation, flips_action, ends_early, loses_lives]
LAYERS = st.builds(Layer, *map(st.sampled_from, (NAMES, BASES, STEPS))) | st.sampled_from(
    [STATISTICS, CLIPPER, wrappers.NormalizeReward]
)
FORMS = {"factory": lambda make, _: make, "sync": lambda make, rows: partial(sync, make, rows)}
FORMS["opaque"] = lambda make, rows: lambda: Opaque(sync(make, rows))


def does(layer, step):
    return getattr(layer, "step", None) is step


def wrapped(core, layers):
    env = core()
    for layer in layers:
        env = layer(env)
    return env


def act(observation):
    return (observation[..., 0] + observation[..., 1] / 4 > 0.9) * 1


def expected_records(core, layers, walks, episodes):
    """The plain loop, on the env without what only serves training. None if nothing says whose reward counts."""
    marked = layers.index(STATISTICS) if STATISTICS in layers else 0
    if STATISTICS not in layers and any(does(layer, doubles_reward) for layer in layers):
        return None
    task = [
        layer
        for depth, layer in enumerate(layers)
        if isinstance(layer, Layer) and not does(layer, loses_lives)
        if not (does(layer, doubles_reward) and depth > marked)
        # An end whose `reset` does not reach the game is a lost life.
        if not (does(layer, ends_early) and any(does(inner, loses_lives) for inner in layers[:depth]))
    ]
    found = []
    for index in range(episodes):
        env = wrapped(core, task)
        for number in range(0 if walks else index, index + 1):
            observation, _ = env.reset(seed=SEED + number)
        total, length, done = 0.0, 0, False
        while not done:
            observation, reward, done, _, _ = env.step(act(observation))
            total, length = total + reward, length + 1
        found.append((total, length))
    return found


def repeats_no_marker(layers):
    return sum(does(layer, loses_lives) for layer in layers) <= 1 and layers.count(STATISTICS) <= 1


@settings(max_examples=200)
@given(
    starts=st.sampled_from(["seed", "fixed", "generator", "counter", "counter-and-seed"]),
    wear=st.sampled_from([None, "resets", "steps"]),
    period=st.sampled_from([2, 7, 30]),
    layers=st.lists(LAYERS, max_size=3).filter(repeats_no_marker),
    form=st.sampled_from(list(FORMS)),
    rows=st.integers(1, 3),
    episodes=st.integers(1, 6),
)
def test_a_generated_env_gets_the_plain_loops_score_or_a_refusal(starts, wear, period, layers, form, rows, episodes):
    core = partial(Generated, starts, wear, period)
    walks = starts not in ("seed", "fixed")
    # What resets alone change is a sequence. In a batch that cannot be parted, a round is one reset.
    assume(wear != "resets" or form != "opaque" or rows == 1 or walks)
    expected = expected_records(core, layers, walks or wear == "resets", episodes)
    env = FORMS[form](partial(wrapped, core, layers), rows)
    try:
        with Evaluator(env, num_episodes=episodes, num_envs=rows) as evaluator:
            results = [records(evaluator.evaluate(act)) for _ in range(3)]
    except EvalError as error:
        results = str(error)
    if expected is None:
        assert 'skip_checks=["reward"]' in results or (walks and form == "opaque" and "row_tasks" in results)
    elif isinstance(results, str):
        assert (walks, form) == (True, "opaque"), results
    else:
        np.testing.assert_allclose(results, [expected] * 3)
