"""What the record costs training, and how long `rl-eval` takes to report it."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import Episode, RLEvalCallback
from rl_eval_callback.lightning.record_keeper import RecordKeeper
from rl_eval_callback.reporting import record
from rl_eval_callback.rollout.metrics import summarize

EVALUATIONS, EPISODES = 200, 32
# A child starts with its parent's peak memory, so a small process stands between this one and the command.
METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
print([time.perf_counter() - started, used.ru_utime + used.ru_stime, megabytes])
"""


def write_runs(root, count):
    """Under two paths. Each run is scored at steps of its own, and tested at its end."""
    rng = np.random.default_rng(0)
    episodes = [
        Episode(index, 10**6 + index, rng.normal(), 500, "truncated", True, {}, True) for index in range(EPISODES)
    ]
    metrics = summarize(episodes)
    for run in range(count):
        url, fit = str(root / "ab"[run % 2] / str(run) / record.FILE_NAME), str(uuid.uuid4())
        steps = [1000 * index + int(rng.integers(1000)) for index in range(EVALUATIONS)]
        for stage, step in (*(("fit", step) for step in steps), ("test", steps[-1])):
            scores = metrics | {"avg_reward": step / 1000 + rng.normal()}
            line = record.Line(record.VERSION, fit, (), "eval", stage, step, step, 0.0, "env='A'", None, scores)
            record.append(url, line, episodes)


def report(root, rounds, *flags):
    command = [sys.executable, "-c", METER, sys.executable, "-m", "rl_eval_callback", root / "a", root / "b", *flags]
    found = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*found, strict=True)]


class Idle(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.actor = torch.nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        return self.actor.bias.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def pauses(folder, episodes, evaluations):
    """The wall and the CPU seconds of each line of a real fit."""
    found, add = [], RecordKeeper.add

    def timed(*arguments):
        wall, cpu = time.perf_counter(), time.thread_time()
        add(*arguments)
        found.append((time.perf_counter() - wall, time.thread_time() - cpu))

    evaluation = RLEvalCallback("CartPole-v1", policy="actor", every_n_steps=1, num_episodes=episodes)
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with mock.patch.object(RecordKeeper, "add", timed):
        L.Trainer(max_epochs=1, callbacks=[evaluation, ModelCheckpoint(folder)], **quiet).fit(
            Idle(), range(evaluations)
        )
    return 1000 * np.array(found)


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        print("The pause for one line of the record")
        for episodes, evaluations in ((EPISODES, EVALUATIONS), (1000, 20)):
            found = pauses(Path(scratch, f"fit{episodes}"), episodes, evaluations)
            (wall, cpu), (slow_wall, slow_cpu) = np.percentile(found, [50, 99], axis=0)
            print(
                f"  {episodes:5} episodes: {wall:.2f} ms ({cpu:.2f} of CPU); "
                f"99th percentile {slow_wall:.2f} ms ({slow_cpu:.2f}); the first line {found[0, 0]:.2f} ms"
            )
        print(f"`rl-eval` on two paths, with start-up; each run has {EVALUATIONS} evaluations of {EPISODES} episodes")
        for count in (6, 50, 500):
            write_runs(root := Path(scratch, str(count)), count)
            size = sum(path.stat().st_size for path in root.rglob(record.FILE_NAME)) / 1e6
            files = "--plot", root / "curves.png", "--table", root / "scores.tex"
            for name, flags in (("text", ()), ("--json", ("--json",)), ("--plot --table", files)):
                wall, cpu, memory = report(root, min(rounds, 3) if count > 50 else rounds, *flags)
                cost = f"{wall:5.2f} s ({cpu:5.2f} of CPU), {memory:3.0f} MB"
                print(f"  {count:3} runs ({size:3.0f} MB), {name:15} {cost}", flush=True)
