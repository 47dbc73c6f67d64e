"""What listening to training adds to a run of the PPO example, and to a batch once its first looks are over.

It is less than two runs differ by, so the time inside our hooks is added up within one.
"""

import statistics
import time
import timeit
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import lightning as L
import torch

from benchmarks.overheads import QUIET, Idle
from benchmarks.timing import with_threads
from examples.ppo import PPO, mlp
from rl_eval_callback import RLEvalCallback
from rl_eval_callback.checks.recording.between_layers import BetweenLayers, Follower
from rl_eval_callback.lightning.listener import Listener

HOOKS = {
    Listener: ("after_batch", "_on_action", "_on_observation"),
    BetweenLayers: ("_before", "_after"),
    Follower: ("__torch_function__",),  # With training's own call inside it.
}


class Stopwatch:
    def __init__(self, clock=time.perf_counter):
        self.clock, self.seconds, self.depth, self.calls = clock, 0.0, 0, 0

    @contextmanager
    def on_our_hooks(self):
        with ExitStack() as stack:
            for cls, names in HOOKS.items():
                for name in names:
                    stack.enter_context(patch.object(cls, name, self.around(getattr(cls, name))))
            yield self

    def around(self, function):
        def timed(*arguments, **keywords):
            self.depth, self.calls, started = self.depth + 1, self.calls + 1, self.clock()
            try:
                return function(*arguments, **keywords)
            finally:
                self.depth -= 1
                self.seconds += 0 if self.depth else self.clock() - started

        return timed


def seconds_of_a_run(env_id, env_steps):
    """In all, and in listening."""
    with Stopwatch().on_our_hooks() as stopwatch:
        started = time.perf_counter()
        module = PPO(env_id, total_env_steps=env_steps, eval_every_n_steps=env_steps)
        with_threads(1, lambda: L.Trainer(max_epochs=1, **QUIET).fit(module))
    return time.perf_counter() - started, stopwatch.seconds


class Acts(Idle):
    """One env step in each batch, as DQN takes."""

    def __init__(self):
        super().__init__(mlp(4, 2, 1.0), 0)
        self.env = gym.make("CartPole-v1")
        self.obs = self.env.reset(seed=0)[0]

    def training_step(self, batch, batch_idx):
        self.obs, _, terminated, truncated, _ = self.env.step(self.actor(torch.tensor(self.obs)).argmax().item())
        if terminated or truncated:
            self.obs = self.env.reset()[0]
        return self.knob * 1


def between_looks(session, rounds):
    """Seconds for the one test that each batch makes of the listener. It takes turns with an empty statement."""
    test = "self._checked_batches - self._first_batch >= self._listener.due"
    timers = [timeit.Timer(each, timer=time.process_time, globals={"self": session}) for each in (test, "pass")]
    ours, empty = map(min, zip(*([timer.timeit(10**5) for timer in timers] for _ in range(rounds)), strict=True))
    return (ours - empty) / 10**5


def later_batches(rounds, first=10_000, last=20_000):
    """The gap between looks doubles, so one look falls into these batches."""

    class Measures(L.Callback):
        heard = 0

        def on_train_batch_start(self, trainer, module, batch, index):
            if index == first:
                stopwatch.seconds = 0.0
                hook = partial(scorer.on_train_batch_end, trainer, module, None, None, 0)
                self.whole = min(timeit.repeat(hook, timer=time.process_time, number=10**4, repeat=rounds)) / 10**4
                self.own = between_looks(scorer._session, rounds)
            self.heard += index > first and stopwatch.calls > 0
            stopwatch.calls = 0

    scorer, measures = RLEvalCallback("CartPole-v1", policy="actor", every_n_steps=10 * last), Measures()
    with Stopwatch(time.process_time).on_our_hooks() as stopwatch:
        trainer = L.Trainer(callbacks=[scorer, measures], max_steps=last, **QUIET)
        with_threads(1, lambda: trainer.fit(Acts(), range(last)))
    print(f"  Between looks: {measures.own * 1e6:.2f} µs of the {measures.whole * 1e6:.2f} µs that we add to a batch")
    print(
        f"  Batches {first:,} to {last:,}: {measures.heard} are listened to, for {stopwatch.seconds * 1000:.0f} ms, "
        f"or {stopwatch.seconds / (last - first) * 1e6:.1f} µs a batch"
    )


def run(rounds):
    print("\nListening to PPO")
    for env_id, env_steps in {"CartPole-v1": 140_000, "Hopper-v5": 60_000}.items():
        runs = [seconds_of_a_run(env_id, env_steps) for _ in range(max(1, rounds // 3))]
        total, share = statistics.median(each for each, _ in runs), statistics.median(ours / of for of, ours in runs)
        print(f"  {env_id:12} {share:.1%} of {total:.0f} s")
    print("Listening to a loop with one env step in each batch")
    later_batches(rounds)
