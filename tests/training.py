"""A module whose score tells its weights, and a quiet Trainer around it."""

import itertools

import lightning as L
import torch
from lightning.pytorch.loggers import Logger

from rl_eval_callback import RLEvalCallback
from rl_eval_callback.support.foreign import is_lightnings
from tests.fakes import Actor, Echo


class Climbs:
    """Each optimizer step adds 1 to the weight. `batches=None` is an endless epoch."""

    def __init__(self, scores=None, batches=None, stride=3, **hparams):
        super().__init__()
        self.save_hyperparameters(hparams)
        self.actor, self.batches, self.stride = Actor(scores), batches, stride
        self.env_steps = 0

    def forward(self, obs):
        return self.actor(obs)

    def training_step(self, batch, batch_idx):
        self.env_steps += self.stride
        self.log("train/weight", self.actor.weight.item() + 1, batch_size=1)
        return -self.actor.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.actor.parameters(), lr=1)

    def train_dataloader(self):
        return itertools.count() if self.batches is None else range(self.batches)


class Climber(Climbs, L.LightningModule):
    pass


class QuietClimber(Climber):
    """For fits of many batches, in which `self.log` would take longer than the step."""

    def training_step(self, batch, batch_idx):
        return -self.actor.weight


class Validated(Climber):
    def val_dataloader(self):
        return range(1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", -self.actor.weight.item(), batch_size=1)


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows, self.hyperparameters = [], {}

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        self.hyperparameters |= params

    def column(self, key):
        return [row[key] for _, row in self.rows if key in row]

    def scores(self, prefix="eval"):
        """(counter, score) of each evaluation; the score is None where it failed."""
        return [
            (row[f"{prefix}/step"], row.get(f"{prefix}/avg_reward")) for _, row in self.rows if f"{prefix}/step" in row
        ]


def callback(env=Echo, **settings):
    return RLEvalCallback(env, **{"num_episodes": 2, **settings})


def trainer_with(*callbacks, cls=L.Trainer, **options):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": Recorder()}
    saves = any(is_lightnings(each, "Checkpoint") for each in callbacks)
    return cls(callbacks=list(callbacks), **{**quiet, "enable_checkpointing": saves, **options})


def fit(module, *callbacks, ckpt_path=None, **options):
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def weight_in(path):
    return torch.load(path, weights_only=True)["state_dict"]["actor.weight"].item()


def diagonal(*steps):
    """Evaluations at these steps, each scoring the weights of its step."""
    return [(step, step) for step in steps]
