"""2,000 evaluations in each mode: memory, descriptors and time must stay flat."""

import time
from itertools import pairwise

import lightning as L
import psutil

from benchmarks.overheads import Idle
from benchmarks.policies import QUIET
from examples.ppo import mlp
from rl_eval_callback import RLEvalCallback

EVALUATIONS, WINDOW = 2000, 400
MODES = {
    "in-process": {},
    "2 workers": {"num_workers": 2},
    "background": {"background": True},
    "Ray": {"backend": "ray", "num_workers": 2},
}


class Gauge(L.Callback):
    """Reads this process and all its descendants at the ends of each window."""

    def __init__(self):
        self.readings = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx % WINDOW == 0:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            family = [each for each in family if each.status() != psutil.STATUS_ZOMBIE]
            memory = sum(each.memory_info().rss for each in family) / 2**20
            self.readings.append((time.perf_counter(), memory, sum(each.num_fds() for each in family)))


def run(rounds):
    print(f"\nSoak: each reading is after {WINDOW} more evaluations")
    for name, settings in MODES.items():
        gauge = Gauge()
        callback = RLEvalCallback("CartPole-v1", policy="actor", num_episodes=8, every_n_steps=1, **settings)
        L.Trainer(callbacks=[callback, gauge], max_epochs=1, **QUIET).fit(
            Idle(mlp(4, 2, 1.0), 0), range(EVALUATIONS + 1)
        )
        clock, memory, descriptors = zip(*gauge.readings, strict=True)
        each = [round(1000 * (later - earlier) / WINDOW, 1) for earlier, later in pairwise(clock)]
        print(
            f"  {name:11} ms {each}  MiB {[round(value) for value in memory[1:]]}  descriptors {list(descriptors[1:])}"
        )
