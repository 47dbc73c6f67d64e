"""Run `rl-eval` in this process, on checkpoints whose scores are known."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_eval_callback import RLEvalCallback
from rl_eval_callback.cli import main
from tests.training import Climber, fit

CLIMBER = ["--module", "tests.training.Climber"]
KEY = RLEvalCallback().state_key


def command(*arguments, status=0):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        found = main(list(map(str, arguments)))
    assert status in (found, None), err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), status=found)


def json_of(*arguments, **options):
    return [json.loads(line) for line in command(*arguments, "--json", **options).out.splitlines()]


def train(*callbacks, module=None, steps=1, folder="saved", **saving):
    """The checkpoint of step `n` has the weight `n`."""
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving or {"every_n_train_steps": 1})
    fit(module or Climber(), *callbacks, saver, max_steps=steps)


def write(path, weight=1.0, step=1, **entries):
    """A `Climber`'s checkpoint, made without the callback."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    stock = {"global_step": step, "epoch": 0, "pytorch-lightning_version": L.__version__}
    torch.save({**stock, "state_dict": {"actor.weight": torch.tensor(float(weight))}, **entries}, path)


def plant():
    """A module that leaves a mark when it is imported."""
    Path("planted.py").write_text("open('imported', 'w').close()\ndef make(*_, **__): pass")
    return Path("imported")
