"""From nothing to a paper's figure and table: PPO on Pendulum, with two learning rates and three seeds each.

One run is preempted half-way and resumed. Needs the `[plot]` extra.

python -m examples.paper
"""

import argparse
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from examples.ppo import PPO

LEARNING_RATES = {"fast": 2e-3, "slow": 5e-4}
SEEDS = (0, 1, 2)
HPARAMS = {"env_id": "Pendulum-v1", "gamma": 0.9}


class TestedPPO(PPO):
    def test_step(self, batch, batch_idx):
        """Lightning runs no test without this method. The callback plays the episodes."""


class Preemption(L.Callback):
    """Does what a cluster does when it wants its machine back."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == trainer.num_training_batches // 2:
            signal.raise_signal(signal.SIGTERM)


def train(folder: Path, hparams: dict, *callbacks: L.Callback) -> None:
    """One job, which goes on from its last checkpoint if it has one. Its scores go to `folder`/evaluations.jsonl."""
    L.seed_everything(hparams["seed"], verbose=False)
    module, last = TestedPPO(**HPARAMS, **hparams), folder / "last.ckpt"
    best = ModelCheckpoint(folder, monitor="eval/avg_reward", mode="max", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[best, *callbacks], **quiet)
    trainer.fit(module, ckpt_path=last if last.exists() else None)
    trainer.test(module, [0], ckpt_path="best", verbose=False)  # The held-out score.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/paper"))
    parser.add_argument("--total_env_steps", type=int, default=60_000)
    parser.add_argument("--eval_every_n_steps", type=int, default=4_000)
    shared = vars(parser.parse_args())
    root = shared.pop("folder")
    if root.exists():
        parser.error(f"{root} exists. Remove it, or give another --folder.")

    torch.set_num_threads(1)  # Networks this small only lose by more.
    for name, learning_rate in LEARNING_RATES.items():
        for seed in SEEDS:
            folder, hparams = root / name / f"seed{seed}", {"learning_rate": learning_rate, "seed": seed, **shared}
            if (name, seed) == ("fast", 1):
                with suppress(SIGTERMException):
                    train(folder, hparams, Preemption())
            train(folder, hparams)

    labels = ",".join(f"learning rate {rate:g}" for rate in LEARNING_RATES.values())
    outputs = ["--labels", labels, "--plot", root / "curves.png", "--table", root / "scores.md"]
    rl_eval = [sys.executable, "-m", "rl_eval_callback"]
    subprocess.run([*rl_eval, *(root / name for name in LEARNING_RATES), *outputs], check=True)
    print(f"\nThe figure is {root / 'curves.png'}, and the table {root / 'scores.md'}.")


if __name__ == "__main__":
    main()
