"""Where evaluation hurts: costly policies, slow envs and suites, each beside the peers at their best."""

import time
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch import nn

from benchmarks.peers import SEED, fastest, lockstep, maker, on_arrays, sb3
from benchmarks.timing import in_turns, ms, ratio
from benchmarks.workloads import Uneven, meta_world
from rl_eval_callback import Evaluator, evaluate
from rl_eval_callback.settings import usable_cores

EPISODES = 32


class Transformer(nn.Module):
    def __init__(self, width=128, depth=2):
        super().__init__()
        self.embed, self.head = nn.Linear(16, width), nn.Linear(width, 4)
        layers = (nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(depth))
        self.layers = nn.Sequential(*layers)

    def forward(self, obs):
        return self.head(self.layers(self.embed(obs)).mean(1)).tanh()


class Cnn(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        convolutions = (nn.Conv2d(3, width // 2, 8, 4), nn.Conv2d(width // 2, width, 4, 2), nn.Conv2d(width, 64, 3))
        layers = (each for convolution in convolutions for each in (convolution, nn.ReLU()))
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 4))

    def forward(self, obs):
        return self.layers(obs / 255).tanh()


def wide_mlp(inputs, outputs, width):
    hidden = (each for size in (inputs, width, width) for each in (nn.Linear(size, width), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(width, outputs), nn.Tanh())


def race(title, peers, ours, rounds):
    seconds = in_turns(peers | ours, rounds, warm_up=3)
    best = seconds[min(peers, key=lambda name: ms(seconds[name]))]
    print(f"\n{title}")
    for name, each in seconds.items():
        print(f"  {name:46} {ms(each):7.0f} ms  {ratio(best, each):5.2f}x the fastest peer")


@torch.no_grad()
def live_rows(envs, act):
    """The least that any evaluator must do: call the policy on the rows in play, and step their envs."""
    observations = {env: env.reset(seed=SEED + index)[0] for index, env in enumerate(envs)}
    total = 0.0
    while observations:
        for env, action in zip(list(observations), act(np.stack(list(observations.values()))), strict=True):
            observations[env], reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                del observations[env]
    return total / len(envs)


def costly_policy(title, make, policy, rounds, episodes=EPISODES, **settings):
    settings["num_episodes"] = episodes
    act = on_arrays(lambda obs: policy(obs.float() if obs.is_floating_point() else obs))
    with ExitStack() as stack:
        options = {"SB3": {}, "lockstep": {}}
        for rows in (episodes, episodes // 2, episodes // 4, episodes // 8):
            dummy = stack.enter_context(closing(DummyVecEnv([make] * rows)))
            options["SB3"][f"{rows} rows"] = partial(sb3, dummy, act, episodes)
            envs = stack.enter_context(closing(gym.vector.SyncVectorEnv([make] * rows, copy=False)))
            options["lockstep"][f"{rows} rows"] = partial(lockstep, envs, act, episodes)
        ours = {
            f"ours, num_workers={workers}": partial(
                stack.enter_context(Evaluator(make, num_workers=workers, **settings)).evaluate, policy
            )
            for workers in (0, usable_cores())
        }
        ours["ours, a new Evaluator each time"] = partial(evaluate, policy, make, **settings)
        name, bare = fastest("a bare loop", {"live rows": partial(live_rows, [make() for _ in range(episodes)], act)})
        race(title, dict(fastest(*each) for each in options.items()), ours | {name: bare}, rounds)


class Samples(Transformer):
    def forward(self, obs):
        return (super().forward(obs) + 0.1 * torch.randn(len(obs), 4)).clamp(-1, 1)


class Denoiser(nn.Module):
    def __init__(self, width=512):
        super().__init__()
        self.net = wide_mlp(256 + 4, 4, width)

    def forward(self, obs):
        action = torch.randn(len(obs), 4)
        for _ in range(4):
            action = action - 0.3 * self.net(torch.cat([obs.flatten(1), action], 1)) + 0.05 * torch.randn_like(action)
        return action.clamp(-1, 1)


class Scheduled(Denoiser):
    """Each call first stores its time steps, as with the schedulers of diffusers."""

    def forward(self, obs):
        self.timesteps = torch.arange(4).flip(0)
        return super().forward(obs)


def costly_policies(rounds):
    costly_policy("A transformer, uneven episodes", Uneven, Transformer().eval(), rounds)
    costly_policy("A CNN on 64x64 pixels, uneven episodes", partial(Uneven, pixels=True), Cnn(), rounds)
    costly_policy("A transformer that samples, uneven episodes", Uneven, Samples().eval(), rounds, deterministic=False)
    costly_policy("A four-step denoiser, uneven episodes", Uneven, Denoiser(), rounds, deterministic=False)
    milder = partial(Uneven, longest=120, others=(20, 60))
    costly_policy("A transformer, less uneven", milder, Transformer().eval(), rounds)
    costly_policy("A CNN, less uneven", partial(milder, pixels=True), Cnn(), rounds)
    costly_policy("A four-step denoiser, less uneven", milder, Denoiser(), rounds, deterministic=False)
    costly_policy("The same with a scheduler", milder, Scheduled(), rounds, deterministic=False)
    cheetah = partial(maker("HalfCheetah-v5"), max_episode_steps=300)
    costly_policy("A 3x1024 MLP on HalfCheetah, equal lengths", cheetah, wide_mlp(17, 6, 1024), rounds)


def other_sizes(rounds):
    """Sizes and mixes of lengths beside those above, to show how far the figures carry."""
    torch.manual_seed(SEED)
    even, spread = partial(Uneven, longest=50, others=(40, 50)), partial(Uneven, longest=90, others=(5, 70))
    costly_policy(
        "A transformer of width 64, 48 episodes of 5 to 90 steps", spread, Transformer(64, 3).eval(), rounds, 48
    )
    costly_policy("A transformer of width 256, 16 episodes of 40 to 50", even, Transformer(256).eval(), rounds, 16)
    costly_policy(
        "A CNN of twice the width, 24 episodes of 5 to 90", partial(spread, pixels=True), Cnn(128), rounds, 24
    )
    costly_policy(
        "A denoiser of width 1024, 40 episodes of 5 to 90", spread, Denoiser(1024), rounds, 40, deterministic=False
    )


def slow_envs(rounds, mix="uneven", **lengths):
    def waits_as_for_a_gpu(obs):
        time.sleep(0.005)
        return obs[:, 0, :4] * 0.5

    make, act = partial(Uneven, step_s=0.002, **lengths), on_arrays(waits_as_for_a_gpu)
    with ExitStack() as stack:
        options = {"SB3": {}, "lockstep": {}}
        for rows in (32, 8, 4):
            subprocesses = stack.enter_context(closing(SubprocVecEnv([make] * rows, "fork")))
            options["SB3"][f"SubprocVecEnv({rows})"] = partial(sb3, subprocesses, act, EPISODES)
            envs = stack.enter_context(closing(gym.vector.AsyncVectorEnv([make] * rows, context="fork")))
            options["lockstep"][f"AsyncVectorEnv({rows})"] = partial(lockstep, envs, act, EPISODES)
        settings, started = {"num_workers": usable_cores(), "policy_in_workers": False}, time.perf_counter()
        with Evaluator(Uneven, num_episodes=2, max_episode_steps=1, **settings) as evaluator:
            evaluator.evaluate(waits_as_for_a_gpu)
            start_s = time.perf_counter() - started
        ours = {"ours": partial(stack.enter_context(Evaluator(make, **settings)).evaluate, waits_as_for_a_gpu)}
        title = f"Envs of 2 ms a step, a policy that sleeps 5 ms a call, {mix}"
        race(title, dict(fastest(*each) for each in options.items()), ours, rounds)
    print(f"  Workers that only step envs start, and play their first step, in {start_s:.2f} s")


@torch.no_grad()
def one_task_after_another(vector_envs, act):
    for envs in vector_envs:
        lockstep(envs, act, envs.num_envs)


def suite(rounds, episodes=5):
    from metaworld.env_dict import MT10_V3

    tasks, policy = {name: partial(meta_world, name) for name in MT10_V3}, wide_mlp(39, 4, 256)
    act = on_arrays(lambda obs: policy(obs.float()))
    with ExitStack() as stack:
        peers = {}
        for cls in (gym.vector.SyncVectorEnv, partial(gym.vector.AsyncVectorEnv, context="fork")):
            envs = [stack.enter_context(closing(cls([make] * episodes))) for make in tasks.values()]
            peers[f"lockstep, {type(envs[0]).__name__}"] = partial(one_task_after_another, envs, act)
        ours = {
            f"ours, num_workers={workers}": partial(
                stack.enter_context(Evaluator(tasks=tasks, num_episodes=episodes, num_workers=workers)).evaluate, policy
            )
            for workers in (0, usable_cores())
        }
        race(f"Meta-World MT10, {episodes} episodes of 150 steps for each task", peers, ours, rounds)


def run(rounds):
    torch.manual_seed(SEED)
    costly_policies(rounds)
    slow_envs(min(rounds, 3), longest=100)
    slow_envs(min(rounds, 3), "less uneven", longest=120, others=(20, 60))
    suite(min(rounds, 3))
