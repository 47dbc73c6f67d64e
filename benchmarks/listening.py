"""What listening to training adds to a run of the PPO example.

It is less than two runs differ by, so the time inside our hooks is added up within one.
"""

import statistics
import time
from contextlib import ExitStack
from unittest.mock import patch

import lightning as L

from benchmarks.overheads import QUIET
from benchmarks.timing import with_threads
from examples.ppo import PPO
from rl_eval_callback.checks.recording.between_layers import BetweenLayers, Follower
from rl_eval_callback.lightning.listener import Listener

HOOKS = {
    Listener: ("after_batch", "_on_action", "_on_observation"),
    BetweenLayers: ("_before", "_after"),
    Follower: ("__torch_function__",),  # With training's own call inside it.
}


class Stopwatch:
    def __init__(self):
        self.seconds, self.depth = 0.0, 0

    def around(self, function):
        def timed(*arguments, **keywords):
            self.depth, started = self.depth + 1, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self.depth -= 1
                self.seconds += 0 if self.depth else time.perf_counter() - started

        return timed


def seconds_of_a_run(env_id, env_steps):
    """In all, and in listening."""
    stopwatch = Stopwatch()
    with ExitStack() as stack:
        for cls, names in HOOKS.items():
            for name in names:
                stack.enter_context(patch.object(cls, name, stopwatch.around(getattr(cls, name))))
        started = time.perf_counter()
        module = PPO(env_id, total_env_steps=env_steps, eval_every_n_steps=env_steps)
        with_threads(1, lambda: L.Trainer(max_epochs=1, **QUIET).fit(module))
    return time.perf_counter() - started, stopwatch.seconds


def run(rounds):
    print("\nListening to PPO")
    for env_id, env_steps in {"CartPole-v1": 140_000, "Hopper-v5": 60_000}.items():
        runs = [seconds_of_a_run(env_id, env_steps) for _ in range(max(1, rounds // 3))]
        total, share = statistics.median(each for each, _ in runs), statistics.median(ours / of for of, ours in runs)
        print(f"  {env_id:12} {share:.1%} of {total:.0f} s")
