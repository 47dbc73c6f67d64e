"""Other tasks, sizes and interfaces, each beside the lean lockstep loop."""

import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import envpool
import gymnasium as gym
import lightning as L
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.overheads import Idle, Timed
from benchmarks.peers import SEED, acting, lockstep, maker, on_arrays
from benchmarks.policies import QUIET, Unevaluated, trained
from benchmarks.timing import in_turns, ms, ratio
from examples.ppo import mlp
from rl_eval_callback import Evaluator, RLEvalCallback, evaluate
from rl_eval_callback.settings import usable_cores


def compare(name, env, policy, episodes, peer, rounds, workers=True):
    counts = (0, usable_cores()) if workers else (0,)
    evaluators = {
        count: Evaluator(env, clip_actions=False, num_episodes=episodes, num_workers=count) for count in counts
    }
    seconds = in_turns(
        {"peer": peer} | {count: partial(each.evaluate, policy) for count, each in evaluators.items()},
        rounds,
        warm_up=1,
    )
    for evaluator in evaluators.values():
        evaluator.close()
    ours = ", ".join(f"{ratio(seconds['peer'], seconds[count]):.2f}x with {count} workers" for count in counts)
    print(f"  {name:38} loop {ms(seconds['peer']):6.0f} ms; {ours}")


def against_lockstep(name, make, policy, episodes, rounds, act=None, rows=None):
    with closing(SyncVectorEnv([make] * (rows or min(episodes, 64)), copy=False)) as envs:
        act = act or on_arrays(lambda obs: policy(obs).argmax(-1))
        compare(name, make, policy, episodes, partial(lockstep, envs, act, episodes), rounds)


def make_atari():
    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1, max_episode_steps=1200)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


class Cnn(nn.Sequential):
    def __init__(self):
        convolutions = (nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3))
        layers = (each for convolution in convolutions for each in (convolution, nn.ReLU()))
        super().__init__(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))

    def forward(self, obs):
        return super().forward(obs / 255)


def make_dict_cartpole():
    half = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict(cart=half, pole=half)
    return gym.wrappers.TransformObservation(
        maker("CartPole-v1")(), lambda obs: {"cart": obs[:2], "pole": obs[2:]}, space
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 64), nn.Linear(64, 1)

    def forward(self, obs, state=None):
        state = self.cell(obs, state)
        return self.head(state), state


def make_uneven():
    """One episode in eight is 25 times as long as the others."""

    class Uneven(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            self.left = 500 if seed is not None and seed % 8 == 0 else 20
            return self.env.reset(seed=seed)

        def step(self, action):
            self.left -= 1
            obs, reward, terminated, truncated, info = self.env.step(action)
            return obs, reward, terminated, truncated or not self.left, info

    return Uneven(maker("CartPole-v1")())


def tasks(rounds):
    actor, normalizer = trained("CartPole-v1")
    balances, cartpole = nn.Sequential(normalizer, actor), maker("CartPole-v1")
    lander = nn.Sequential(*reversed(trained("LunarLander-v3")))
    against_lockstep("LunarLander, 32 episodes", maker("LunarLander-v3"), lander, 32, rounds)
    against_lockstep("Breakout with a CNN, 8 episodes", make_atari, Cnn(), 8, rounds)

    def on_dict(obs):
        return balances(torch.cat([obs["cart"], obs["pole"]], 1))

    def dict_act(obs):
        return on_dict({key: torch.from_numpy(value) for key, value in obs.items()}).argmax(1).numpy()

    against_lockstep("Dict observations, 32 episodes", make_dict_cartpole, on_dict, 32, rounds, dict_act)
    recurrent, memory = Recurrent(), [None]

    def recurrent_act(obs):
        action, memory[0] = recurrent(torch.from_numpy(obs), memory[0])
        return action.numpy()

    against_lockstep("A GRU on Pendulum, 32 episodes", maker("Pendulum-v1"), recurrent, 32, rounds, recurrent_act)
    against_lockstep("CartPole, 5 episodes", cartpole, balances, 5, rounds)
    falls = mlp(4, 2, 1.0)
    nn.init.normal_(falls[-1].bias)
    against_lockstep("CartPole untrained, 5,000 episodes", cartpole, falls, 5000, rounds)
    act = on_arrays(acting(actor, normalizer, discrete=True))
    with closing(SyncVectorEnv([make_uneven] * 16)) as envs:
        compare(
            "A built vector env, uneven episodes", envs, balances, 64, partial(lockstep, envs, act, 64), rounds, False
        )

    def make_pool(num_envs, seed):
        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    compare(
        "EnvPool CartPole, 32 episodes",
        make_pool,
        balances,
        32,
        partial(lockstep, make_pool(32, SEED), act, 32),
        rounds,
    )


def one_shot(rounds):
    for env_id in ("CartPole-v1", "Hopper-v5"):
        actor, normalizer = trained(env_id)
        act = on_arrays(acting(actor, normalizer, env_id == "CartPole-v1"))

        def peer(env_id=env_id, act=act):
            with closing(SyncVectorEnv([maker(env_id)] * 32, copy=False)) as envs:
                lockstep(envs, act, 32)

        ours = partial(evaluate, actor, env_id, normalizer=normalizer, clip_actions=False)
        seconds = in_turns({"peer": peer, "ours": ours, "workers": partial(ours, num_workers="auto")}, min(rounds, 3))
        print(
            f"  One-shot `evaluate`, {env_id}: loop {ms(seconds['peer']):.0f} ms; "
            f"{ratio(seconds['peer'], seconds['ours']):.2f}x; {ms(seconds['workers']):.0f} ms with workers to start"
        )


def command():
    actor, normalizer = trained("Hopper-v5")
    module = Unevaluated("Hopper-v5")
    module.actor, module.normalizer = actor, normalizer
    trainer = L.Trainer(**QUIET)
    trainer.strategy.connect(module)
    flags = [
        "--module=examples.ppo.PPO",
        "--policy=actor",
        "--no-clip-actions",
        "--normalizer=normalizer",
        "--env=examples.ppo.make_env",
    ]
    flags.append('--env-kwargs={"env_id": "Hopper-v5"}')
    with TemporaryDirectory() as folder:
        for number in range(20):
            trainer.save_checkpoint(Path(folder, f"{number}.ckpt"))
        for name, arguments in {
            "--help": ["--help"],
            "1 Hopper checkpoint": [f"{folder}/0.ckpt", *flags],
            "20": [folder, *flags],
            "20 with workers": [folder, *flags, "--num-workers", "auto"],
        }.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "rl_eval_callback", *arguments], check=True, capture_output=True)
            print(f"  rl-eval, {name}: {time.perf_counter() - started:.2f} s")


class ReportsItsTime(Timed):
    def on_fit_end(self, trainer, module):
        if trainer.is_global_zero:
            print(f"  Callback, HalfCheetah, 16 episodes, {trainer.world_size} rank(s): {ms(self.seconds[2:]):.0f} ms")


def ranks(rounds):
    for options in ({}, {"strategy": "ddp_spawn", "devices": 2}):
        callback = ReportsItsTime(
            "HalfCheetah-v5", clip_actions=False, policy="actor", num_episodes=16, every_n_steps=1
        )
        module = Idle(mlp(17, 6, 1.0).requires_grad_(False), 0)
        L.Trainer(callbacks=[callback], max_steps=rounds + 2, **QUIET, **options).fit(module, DataLoader(range(99)))


def features(rounds):
    """Each through each interface, beside the same evaluation without it."""
    plain, planner = mlp(3, 1, 1.0), nn.Sequential(nn.Flatten(), mlp(6, 8, 1.0), nn.Unflatten(1, (8, 1)))
    cases = {
        "plain": (plain, {}),
        "history of 2, chunks of 4": (planner, {"n_obs_steps": 2, "n_action_steps": 4}),
        "an episode metric": (plain, {"episode_metrics": {"top": lambda episode: episode["reward"].max()}}),
        "a memory with reset()": (Smoothed(plain), {}),
        "8 tasks": (plain, {"tasks": {str(g): {"env_kwargs": {"g": g}} for g in range(8)}}),
        "workers that only step envs": (plain, {"num_workers": usable_cores(), "policy_in_workers": False}),
    }
    for episodes in (8, 256):
        contenders = {"Evaluator": {}, "evaluate": {}, "callback": {}}
        with ExitStack() as stack:
            for name, (policy, extra) in cases.items():
                settings = {"num_episodes": episodes // len(extra.get("tasks", "1")), "clip_actions": False, **extra}
                evaluator = stack.enter_context(Evaluator("Pendulum-v1", **settings))
                contenders["Evaluator"][name] = partial(evaluator.evaluate, policy)
                contenders["evaluate"][name] = partial(evaluate, policy, "Pendulum-v1", **settings)
                contenders["callback"][name] = partial(fit_one_step, policy, settings)
            for interface, each in contenders.items():
                seconds = in_turns(each, min(rounds, 3), warm_up=1)
                ratios = ", ".join(f"{name} {ratio(seconds[name], seconds['plain']):.2f}" for name in list(each)[1:])
                print(f"  {interface}, {episodes} episodes: {ms(seconds['plain']):.0f} ms. Times as long: {ratios}")


class Smoothed:
    def __init__(self, net):
        self.net = net

    def reset(self):
        self.last = 0

    def __call__(self, obs):
        self.last = 0.5 * self.last + self.net(obs)
        return self.last


def fit_one_step(policy, settings):
    callback = RLEvalCallback("Pendulum-v1", policy="actor", **settings)
    L.Trainer(callbacks=[callback], max_steps=1, **QUIET).fit(Idle(policy, 0), range(9))


def run(rounds):
    print("\nNot tuned for: how many times as fast as the lockstep loop")
    torch.manual_seed(0)
    tasks(rounds)
    features(rounds)
    one_shot(rounds)
    command()
    ranks(rounds)
