"""An env with another API is told so, with the recipe. These look-alikes are none that Shimmy could convert."""

import gymnasium
import numpy as np
import pytest
import torch

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Corridor, records, zeros


class Env:
    """The old `gym.Env`."""

    observation_space, action_space = Corridor.observation_space, Corridor.action_space

    def step(self, action):
        return np.zeros(2), 1.0, True, {}


class Gym21(Env):
    def reset(self):
        return np.zeros(2)


class Gym26(Env):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}


class OldApiOnANewBase(Gym21, gymnasium.Env):
    pass


class ResetWithoutInfo(Env, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2)


class Environment:
    """`dm_env.Environment`."""

    reset = step = observation_spec = action_spec = lambda *_: None


class ParallelEnv:
    possible_agents = ("left", "right")

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.possible_agents, np.ones(2, np.float32)), {}

    def step(self, actions):
        done = dict.fromkeys(actions, True)
        return self.reset()[0], {agent: 1.0 + action for agent, action in actions.items()}, done, done, {}

    def action_space(self, agent):
        return Corridor.action_space


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("cls", "advice"),
    [
        (Gym21, "old `gym`.*Wrap it in a `gymnasium.Env`"),
        (Gym26, "old `gym`.*Wrap it in a `gymnasium.Env`"),
        (OldApiOnANewBase, "old `gym` API.*seed=None"),
        (ResetWithoutInfo, "old `gym` API.*seed=None"),
        (Environment, "dm_env env.*Wrap it in a `gymnasium.Env`"),
        (ParallelEnv, "PettingZoo env.*dicts by agent"),
    ],
)
def test_the_refusal_names_the_library_and_the_way_out(cls, advice, built):
    with pytest.raises(EvalError, match=advice):
        evaluate(zeros, cls() if built else cls)


def test_the_pettingzoo_recipe_works():
    class Team(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict(left=Corridor.observation_space, right=Corridor.observation_space)
        action_space = gymnasium.spaces.Dict(left=Corridor.action_space, right=Corridor.action_space)
        game = ParallelEnv()

        def reset(self, *, seed=None, options=None):
            return self.game.reset(seed)

        def step(self, action):
            observations, rewards, terminated, truncated, _ = self.game.step(action)
            return observations, sum(rewards.values()), all(terminated.values()), all(truncated.values()), {}

    def policy(obs):
        return {"left": zeros(obs["left"]), "right": torch.ones_like(zeros(obs["right"]))}

    assert records(evaluate(policy, Team, num_episodes=2)) == [(3, 1)] * 2
