"""Isaac Lab's, mjlab's and older rsl_rl's conventions, without their simulators.

Each library is recognised by the package of a base class, so each stand-in has an empty one that claims it.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import nn


def from_package(package):
    return type("Base", (), {"__module__": package})


class Curriculum:
    """Its one term moves the starts further out at each reset, and its first stage is not the config's."""

    def __init__(self, env):
        self.env, self.active_terms = env, ["distance"]

    def compute(self, env_ids=None):
        self.env.nearest_start = 0.1 + self.env.common_step_counter / 100


class Point(gym.Env):
    """A point must reach the origin. Observation groups, reused outputs, same-step reset, process-wide seeding."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    actor_group = "policy"
    single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, curriculum=False, **config):
        self.num_envs, self.device, self.common_step_counter = num_envs, "cpu", 0
        self.cfg = SimpleNamespace(**{"steps": 12, "is_finite_horizon": False, **config})
        self.curriculum_manager = Curriculum(self) if curriculum else None
        self.nearest_start = 5.0 if curriculum else 0.1
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (num_envs, 1))
        sizes = {self.actor_group: 1, "critic": 2}
        self.observation_space = gym.spaces.Dict(
            {group: gym.spaces.Box(-np.inf, np.inf, (num_envs, size)) for group, size in sizes.items()}
        )
        self.position, self.reward = torch.zeros(num_envs, 1), torch.zeros(num_envs)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64)
        self.terminated, self.timed_out = torch.zeros(2, num_envs, dtype=torch.bool)
        self.extras = {}

    @property
    def max_episode_length(self):
        return self.cfg.steps

    def reset(self, *, seed=None, options=None):
        assert options is None
        if seed is not None:
            torch.manual_seed(seed)
            np.random.seed(seed)
        self._reset_idx(torch.arange(self.num_envs))
        return self.observe(), self.extras

    def step(self, actions):
        self.position += actions
        self.episode_length_buf += 1
        self.common_step_counter += 1
        self.reward.copy_(-self.position[:, 0].abs())
        self.terminated.copy_(self.reward > -0.05)
        self.timed_out.copy_(self.episode_length_buf >= self.max_episode_length)
        if len(finished := (self.terminated | self.timed_out).nonzero()[:, 0]):
            self._reset_idx(finished)
        return self.observe(), self.reward, self.terminated, self.timed_out, self.extras

    def _reset_idx(self, env_ids):
        if self.curriculum_manager:
            self.curriculum_manager.compute(env_ids=env_ids)
        self.extras["log"] = {"Episode_Reward/distance": self.reward[env_ids].mean()}
        self.position[env_ids] = torch.rand(len(env_ids), 1) ** 2 + self.nearest_start
        self.episode_length_buf[env_ids] = 0

    def render(self):
        """One image for the whole batch."""
        return np.zeros((16, 16, 3), np.uint8)

    def observe(self):
        privileged = torch.cat([self.position, self.episode_length_buf[:, None]], 1)
        return {self.actor_group: self.position, "critic": privileged}


class IsaacLike(Point, from_package("isaaclab.envs")):
    pass


class DirectTask(IsaacLike):
    """A full reset starts each row at a random time, in a new buffer."""

    def _reset_idx(self, env_ids):
        super()._reset_idx(env_ids)
        if len(env_ids) == self.num_envs:
            self.episode_length_buf = torch.randint_like(self.episode_length_buf, high=self.max_episode_length)


@dataclass
class Box:
    """mjlab has spaces of its own."""

    shape: tuple


class MjlabLike(Point, from_package("mjlab.envs")):
    metadata = {}  # noqa: RUF012
    actor_group = "actor"
    single_action_space = Box((1,))


class RslRlWrapper(VecEnv):
    """As both projects write it: an unseeded reset, integer dones, time-outs in the extras if at all."""

    def __init__(self, env):
        self.env, self.num_envs, self.num_actions = env, env.num_envs, 1

    def get_observations(self):
        return TensorDict(self.env.observe(), [self.num_envs])

    def reset(self):
        return self.get_observations(), self.env.reset()[1]

    def step(self, actions):
        _, reward, terminated, truncated, extras = self.env.step(actions)
        if not self.env.cfg.is_finite_horizon:
            extras["time_outs"] = truncated
        return self.get_observations(), reward, (terminated | truncated).long(), extras


class RslRl2Wrapper(RslRlWrapper):
    """The observation is the actor's group alone, and `get_observations` gives the extras with it."""

    def get_observations(self):
        groups = self.env.observe()
        return groups["policy"], {"observations": groups}

    def step(self, actions):
        (observations, _), *rest = super().step(actions)
        return observations, *rest


class ActorCritic3(nn.Module, from_package("rsl_rl.modules")):
    """rsl_rl 3 has no `forward`, and `actor` leaves the normalizer out."""

    is_recurrent = False

    def __init__(self):
        super().__init__()
        self.obs_groups = {"policy": ["policy"], "critic": ["critic"]}
        self.actor, self.actor_obs_normalizer = nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1).eval()
        nn.init.constant_(self.actor.weight, -0.4)
        self.actor_obs_normalizer.running_var.fill_(4)

    def forward(self):
        raise NotImplementedError

    def act(self, obs):
        return torch.normal(self.act_inference(obs), 0.01)

    def act_inference(self, obs):
        return self.actor(self.actor_obs_normalizer(torch.cat([obs[each] for each in self.obs_groups["policy"]], -1)))


def approach(position):
    return -0.2 * position


def point_loop(act, episodes, rows, seed):
    """Each episode is its row's first, after a reset with its round's seed. `act` is made anew for each."""
    scores = []
    for index in range(episodes):
        env, row, policy = Point(rows), index % rows, act()
        observations, _ = env.reset(seed=seed + index - row)
        rewards, done = [], False
        while not done:
            with torch.no_grad():
                observations, reward, terminated, truncated, _ = env.step(policy(observations))
            rewards.append(reward[row].item())
            done = terminated[row] or truncated[row]
        scores.append((sum(rewards), len(rewards)))
    return scores
