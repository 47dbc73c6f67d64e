"""What a Trainer's user is told about opening a checkpoint: that this one is damaged, or that one will need flags."""

from collections.abc import Sequence

from lightning.fabric.utilities.cloud_io import get_filesystem

from rl_eval_callback.checkpoints.checkpoint_files import refuse_damaged
from rl_eval_callback.errors import EvalError
from rl_eval_callback.lightning.private import Trainer

_AS_A_METHOD = "a method of the module, given by its name"
_IN_A_FILE = "a function at the top of a file that can be imported, other than the training script"
_HOW = {
    "env": f"a registered id, or {_IN_A_FILE}, with its arguments in `env_kwargs`",
    "policy": _AS_A_METHOD,
    "normalizer": "an attribute or a method of the module, given by its name",
    "episode_metrics": f"for each, {_AS_A_METHOD}",
    "success": f"a key of `info`, or {_IN_A_FILE}",
    "reset_options": f"plain values, or {_IN_A_FILE}",
    "tasks": f"plain values, and for each env a registered id or {_IN_A_FILE}",
}


def how_to_name(settings: Sequence[str]) -> str:
    """A message on how to write each of these settings so that a checkpoint can store it."""
    lines = (f"  {name}: write {_HOW.get(name, 'numbers, text, arrays, lists and dicts only')}" for name in settings)
    heading = "A checkpoint cannot name these settings of the evaluation, so `rl-eval` will need a flag for each."
    return "\n".join((heading, *lines))


def refuse_damaged_checkpoint(trainer: Trainer) -> None:
    """Raise `EvalError` if the file that the Trainer has just loaded is damaged."""
    if not trainer.ckpt_path or not (files := get_filesystem(path := str(trainer.ckpt_path))).isfile(path):
        return
    with files.open(path, "rb") as file:
        try:
            refuse_damaged(file)
        except EvalError as error:
            raise EvalError(f"{path} cannot be opened. {error}") from error.__cause__
