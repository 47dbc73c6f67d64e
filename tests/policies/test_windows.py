"""`n_obs_steps` and `n_action_steps`, held to a plain loop with a deque and a queue."""

from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_eval_callback import Actor, EvalError, evaluate
from tests.fakes import SEED, Opaque, Spy, records, sync


class Drift(gym.Env):
    """A point that the action pushes, for a seeded number of steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.left = self.np_random.normal(size=2).astype(np.float32), int(self.np_random.integers(1, 12))
        return self.x, {}

    def step(self, action):
        self.x, self.left = self.x + action, self.left - 1
        return self.x, float(self.x.sum()), self.left == 0, False, {}


def plan(history):
    """[..., 3, 2] to [..., 5, 2]. Each age and each step of the horizon has its own weight."""
    mixed = history[..., 0, :] * 0.1 - history[..., 1, :] * 0.2 - history[..., 2, :] * 0.3
    return torch.stack([mixed / (step + 1) for step in range(5)], -2)


def plain_chunks(policy, played, episodes, normalize=lambda obs: obs, cap=99):
    found = []
    for index in range(episodes):
        env, queue, total, length, done = Drift(), [], 0.0, 0, False
        history = deque([env.reset(seed=SEED + index)[0]] * 3, maxlen=3)
        while not done and length < cap:
            queue = queue or list(policy(normalize(torch.tensor(np.array(history))))[:played].numpy())
            observation, reward, done, _, _ = env.step(queue.pop(0))
            history.append(observation)
            total, length = total + reward, length + 1
        found.append((pytest.approx(total, rel=1e-5, abs=1e-5), length))
    return found


ENVS = {
    "single": {"env": Drift, "num_envs": 3},
    "batched": {"env": lambda: Opaque(sync(Drift, 4))},
    "unbatched": {"env": Drift, "num_envs": 2, "batched": False},
    "workers": {"env": Drift, "num_envs": 3, "num_workers": 2},
}


@pytest.mark.parametrize(("kind", "played"), [*((kind, 4) for kind in ENVS), ("single", 1), ("single", 5)])
def test_history_and_chunks_give_the_plain_loops_episodes(kind, played):
    result = evaluate(plan, num_episodes=10, n_obs_steps=3, n_action_steps=played, **ENVS[kind])
    assert records(result) == plain_chunks(plan, played, 10)


def test_a_cap_ends_an_episode_inside_a_chunk():
    result = evaluate(plan, Drift, num_episodes=9, num_envs=2, n_obs_steps=3, n_action_steps=4, max_episode_steps=6)
    assert records(result) == plain_chunks(plan, 4, 9, cap=6)


def test_each_frame_is_normalized_by_the_same_frozen_statistics():
    class UpdatesAfterwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.tensor([1.0, -1.0]))

        def forward(self, obs):
            normalized = obs - self.centre
            self.centre += 0.1 * normalized.mean(0)
            return normalized

    result = evaluate(plan, Drift, normalizer=UpdatesAfterwards(), num_episodes=5, n_obs_steps=3, n_action_steps=2)
    assert records(result) == plain_chunks(plan, 2, 5, lambda obs: obs - torch.tensor([1.0, -1.0]))


def test_the_policy_is_called_once_for_each_chunk():
    spy = Spy()

    class Counts(Actor):
        def act(self, step):
            spy(step.time[0].item())
            return torch.zeros(len(step.time), 8, 1)

    evaluate(Counts(), "Pendulum-v1", num_episodes=2, n_action_steps=8)
    assert spy.seen[-25:] == list(range(0, 200, 8))


def test_a_sampling_policy_repeats_itself_with_any_number_of_workers():
    def denoise(history):
        return plan(history) + 0.1 * torch.randn(len(history), 5, 2)

    settings = {"num_episodes": 6, "num_envs": 2, "n_obs_steps": 3, "n_action_steps": 2}
    alone, shared = (evaluate(denoise, Drift, deterministic=False, num_workers=n, **settings) for n in (0, 2))
    assert alone.episodes == shared.episodes != evaluate(plan, Drift, **settings).episodes
    with pytest.raises(EvalError, match="deterministic=False"):
        evaluate(denoise, Drift, **settings)


class Captioned(gym.Env):
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (4, 4, 3), np.uint8), text=gym.spaces.Text(9, charset="abcdefgo 0123456789")
    )
    action_space = gym.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        self.t, self.length = 0, 3 + (seed or 0) % 3
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(action), self.t == self.length, False, {}

    def observe(self):
        return {"image": np.full((4, 4, 3), self.t, np.uint8), "text": f"go {self.t}"}


@pytest.mark.parametrize("env", [Captioned, lambda: Opaque(sync(Captioned))])
@pytest.mark.parametrize("wrap", [lambda logits: logits, lambda logits: torch.distributions.Categorical(logits=logits)])
def test_images_and_text_get_a_time_axis_and_discrete_chunks_are_read(env, wrap):
    def policy(obs):
        assert obs["image"].dtype is torch.uint8
        assert obs["image"].shape[1:] == (2, 4, 4, 3)
        older = torch.tensor([int(texts[0][-1]) for texts in obs["text"]])
        return wrap(nn.functional.one_hot(torch.stack([older % 3, older * 0 + 2], 1), 3).float())

    # Called at steps 0, 2 and 4, when the older text says 0, 1 and 3. So it plays 1, 3, 2, 3, 1.
    result = evaluate(policy, env, num_episodes=3, num_envs=2, seed=0, n_obs_steps=2, n_action_steps=2)
    assert records(result) == [(6, 3), (9, 4), (10, 5)]


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (plan, {"n_obs_steps": 3, "n_action_steps": 6}, r"n_action_steps=6.*\(2, 5, 2\)"),
        (lambda obs: obs, {"n_action_steps": 2}, r"n_action_steps=2.*\(2, 2\)"),
        (plan, {"n_obs_steps": 3}, "say how many to play in `n_action_steps`"),
        (plan, {"n_obs_steps": 0}, "`n_obs_steps` must be between 1"),
    ],
)
def test_a_wrong_value_is_named(policy, settings, message):
    with pytest.raises(EvalError, match=message):
        partial(evaluate, num_episodes=2)(policy, Drift, **settings)
