"""Policies trained by the PPO example, kept between runs."""

from pathlib import Path

import lightning as L
import torch

from benchmarks.timing import with_threads
from examples.ppo import PPO

FOLDER = Path(__file__).with_name(".policies")
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Unevaluated(PPO):
    def configure_callbacks(self):
        return []


def trained(env_id, steps=100_000):
    """The actor and its normalizer."""
    L.seed_everything(0, verbose=False)
    module, path = Unevaluated(env_id, total_env_steps=steps), FOLDER / f"{env_id}.pt"
    if not path.exists():
        with_threads(1, lambda: L.Trainer(max_epochs=1, **QUIET).fit(module))
        FOLDER.mkdir(exist_ok=True)
        torch.save(module.state_dict(), path)
    module.load_state_dict(torch.load(path))
    return module.actor, module.normalizer
