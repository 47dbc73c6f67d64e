"""What it costs to know that kept envs are up to date, and how many envs a repeated evaluation builds.

`python -m benchmarks.witness FOLDER` also plays the shared workloads beside the package in that folder.
"""

import statistics
import subprocess
import sys
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import gymnasium as gym
import torch

from benchmarks import versions
from examples.ppo import mlp
from rl_eval_callback import Evaluator
from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.envs.starts.witness import Witness
from rl_eval_callback.workers.configuration import EnvConfiguration

SHARED = ("CartPole", "Hopper", "Breakout", "Meta-World MT10")
WATCHING = ((Witness, "examine"), (EnvConfiguration, "update"), (EnvConfiguration, "note_own_changes"))
WARM_UP = 3
"""The first looks measure what a look costs."""


def slow_to_build():
    time.sleep(2)
    return gym.make("CartPole-v1")


def workloads():
    def untrained(env, **settings):
        return lambda: (mlp(4, 2, 1.0), None, env, settings)

    return {name: each for name, each in versions.workloads().items() if name in SHARED} | {
        "CartPole untrained, by its id": untrained("CartPole-v1"),
        "CartPole untrained, by a lambda": untrained(lambda: gym.make("CartPole-v1")),
        "An env that takes 2 s to build": untrained(slow_to_build, num_envs=2),
    }


def metered(owner, name, seconds, calls):
    method = getattr(owner, name)

    def timed(*arguments):
        started = time.process_time()
        try:
            return method(*arguments)
        finally:
            seconds[name] += time.process_time() - started
            calls[name] += 1

    return mock.patch.object(owner, name, timed)


def measure(name, workload, rounds):
    torch.manual_seed(0)
    policy, normalizer, env, settings = workload()
    seconds, calls, found = Counter(), Counter(), []
    with Evaluator(env, clip_actions=False, **settings) as evaluator, ExitStack() as stack:
        for owner, method in (*WATCHING, (EnvSource, "build"), (Evaluator, "evaluate")):
            stack.enter_context(metered(owner, method, seconds, calls))
        for _ in range(WARM_UP + rounds):
            seconds.clear(), calls.clear()
            evaluator.evaluate(policy, normalizer)
            watching = sum(seconds[method] for _, method in WATCHING)
            found.append((seconds["evaluate"], watching / seconds["evaluate"], calls["build"]))
    total, share, builds = zip(*found[WARM_UP:], strict=True)
    cost = f"{1000 * statistics.median(total):7.0f} ms, of which {statistics.median(share):.1%}"
    print(f"  {name:34} {cost}; envs built: at most {max(builds)}", flush=True)


def run(rounds):
    print("A repeated evaluation's CPU time, and the share that goes to the witness and the settings")
    for name, workload in workloads().items():
        measure(name, workload, rounds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(rounds=5)
    for folder in sys.argv[1:]:
        # In a process that has yet to import the package.
        subprocess.run([sys.executable, "-m", versions.__name__, folder, *SHARED], check=True)
