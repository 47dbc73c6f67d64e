"""What the private copy costs, in time and in memory."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from benchmarks.timing import in_turns, ms
from examples.ppo import mlp
from rl_eval_callback import evaluate
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.agent_copy import AgentCopy, prepare_original
from rl_eval_callback.policies.copying.stand_ins import Needs
from rl_eval_callback.policies.isolation import Isolation

ROWS = 32


class Holds(L.LightningModule):
    def __init__(self, experience):
        super().__init__()
        self.actor, self.critic, self.experience = mlp(3, 1, 1.0), mlp(3, 1, 1.0), experience

    def forward(self, obs):
        return self.actor(obs)


class Transformer(nn.Module):
    """100 million parameters."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 768), nn.Linear(768, 1)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(14)))

    def forward(self, obs):
        return self.head(self.layers(self.embed(obs)[:, None])[:, 0]).tanh()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 2048), nn.Linear(2048, 1)
        self.layers = nn.Sequential(*(nn.Softsign() for _ in range(8)))

    def forward(self, obs):
        values = self.embed(obs)
        for _ in range(50):
            values = self.layers(values)
        return self.head(values).tanh()


class LooksUp(nn.Module):
    """Reads a table of 400 MB."""

    def __init__(self, ones):
        super().__init__()
        self.table = ones((10**8, 1), dtype=torch.float32 if ones is torch.ones else np.float32)

    def forward(self, obs):
        return torch.as_tensor(self.table[obs[:, 0].abs().long().numpy()]).tanh()


def tree(depth, width):
    return [tree(depth - 1, width) for _ in range(width)] if depth else 0.0


def copy_once(policy):
    """The walk, the copy, its journal, the switch to eval mode, and the way back."""
    agent = Agent.of(policy)
    with Isolation(None, {}) as isolation, AgentCopy(agent, prepare_original(agent, isolation, Needs())):
        pass


def times(rounds):
    policies = {
        "A 64x64 network": partial(mlp, 3, 1, 1.0),
        "The same beside a million transitions": lambda: Holds([(step, 0.0) for step in range(10**6)]),
        "The same beside a tree of a million leaves": lambda: Holds(tree(3, 100)),
        "The same beside a tree of depth 16": lambda: Holds(tree(16, 2)),
        "A transformer of 100M parameters": Transformer,
    }
    for name, build in policies.items():
        seconds = in_turns({name: partial(copy_once, build())}, rounds)[name]
        print(f"  {name:46} {ms(seconds):6.2f} ms")


def peaks(build):
    """The process's peak in MB: at the start, after a plain call beside the envs, and after an evaluation."""

    def peak():
        # Not `ru_maxrss`, which a new process inherits.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    evaluate(mlp(3, 1, 1.0), "Pendulum-v1", max_episode_steps=8, clip_actions=False)
    start, policy = peak(), build().eval()
    envs = [gym.make("Pendulum-v1") for _ in range(ROWS)]
    with torch.no_grad():
        policy(torch.as_tensor(np.stack([env.reset()[0] for env in envs])))
    plain = peak()
    evaluate(policy, "Pendulum-v1", max_episode_steps=8, clip_actions=False)
    return start, plain, peak()


def memory():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave the process.
    policies = {
        "A denoiser of 50 steps": Denoiser,
        "A transformer of 100M parameters": Transformer,
        "A table of 400 MB in torch": partial(LooksUp, torch.ones),
        "A table of 400 MB in NumPy": partial(LooksUp, np.ones),
    }
    for name, build in policies.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            start, plain, ours = process.submit(peaks, build).result()
        print(f"  {name:46} plain {plain - start:5.0f} MB, ours {ours - start:5.0f} MB; {ours / plain:.2f}x in all")


def run(rounds):
    print("\nThe private copy: one copy's time, and an evaluation's peak memory")
    times(rounds)
    memory()
