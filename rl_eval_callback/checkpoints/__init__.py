"""Our state in a Lightning checkpoint, and the functions that give it to a deployed policy.

`learned` captures what a fit has changed beside the weights, and `data` encodes it. `rebuilding` restores a module, and
compares its answers with a stored sample. That sample is taken where the episodes are played
(`rollout/checkpoint_sample.py`), and `lightning/stored_state.py` pairs it with the weights that earned the score.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from rl_eval_callback.checkpoints import checkpoint_files
from rl_eval_callback.checkpoints.formats import FORMAT, State, migrated, state_key, stored_states
from rl_eval_callback.checkpoints.learned.restoring import put_back
from rl_eval_callback.checkpoints.learned.target import PARTS, Target
from rl_eval_callback.checkpoints.rebuilding import entries_of, names, rebuild
from rl_eval_callback.checkpoints.trust import import_paths, stays_in_users_code
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.normalizers import stored_statistics
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.settings.selectors import imported

__all__ = ["FORMAT", "load_normalizer", "migrated", "restore_normalizer", "restore_policy", "state_key"]

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]

_IF_YOUR_OWN = "If the file is your own, pass `torch.load(path, weights_only=False)` in place of its path."


def restore_policy(checkpoint: Checkpoint, module: Any, prefix: str = "eval") -> None:
    """Give a module what its policy and its normalizer had learned beside their weights, and check its answers.

    `module` has the checkpoint's weights, as one from `load_from_checkpoint` does. `checkpoint` is a path or a loaded
    checkpoint. Raises `EvalError` if the policy then answers otherwise than it did when it was scored. The statistics
    of a training env are not part of a module: `load_normalizer` gives those.
    """
    state = _state_in(checkpoint, prefix)
    settings, statistics = state["settings"], state["normalizer"] and stored_statistics(state["normalizer"])
    parts = PARTS if statistics is None else PARTS[:1]
    selectors = {part: _selector(settings, part, module, isinstance(checkpoint, Mapping)) for part in parts}
    target = Target(module, **selectors, accelerator=module.device)
    checks = Checks(settings.get("skip_checks") or ())

    def agent() -> Agent:
        return Agent.of(target.selected("policy"), statistics or target.selected("normalizer"), module)

    rebuild(state, target, agent, checks)
    for note in checks.notes.values():
        warnings.warn(note, stacklevel=2)


def load_normalizer(checkpoint: Checkpoint, prefix: str = "eval") -> EnvStatistics:
    """The training env's observation statistics, frozen as of that checkpoint.

    Call it on raw observations, or pass it as `normalizer`. `checkpoint` is a path or a loaded checkpoint.
    """
    statistics = stored_statistics(_normalizer_in(_state_in(checkpoint, prefix)))
    if statistics is None:
        raise EvalError(
            "This normalizer is an object of your own class. Build one, and fill it with "
            "`restore_normalizer(checkpoint, normalizer)`."
        )
    return statistics


def restore_normalizer(checkpoint: Checkpoint, target: object, prefix: str = "eval") -> None:
    """Put the checkpoint's statistics back into a training env, or into a normalizer of the class that was named."""
    state = _state_in(checkpoint, prefix)
    if (statistics := stored_statistics(_normalizer_in(state))) is not None:
        statistics.restore(target)
        return
    unplaced, too_large, *_ = put_back(
        Target(None, None, lambda _: target), "normalizer", entries_of(state, "normalizer")
    )
    if unplaced:
        raise EvalError(f"The checkpoint's normalizer has {names(unplaced)}, which this one lacks.")
    if too_large:
        raise EvalError(f"The normalizer's {names(too_large)} was too large to be stored. Make it a buffer.")


def _selector(settings: Mapping[str, Any], name: str, module: Any, is_trusted: bool) -> Any:
    path = settings[name]
    if name in settings.get("unstored", ()):
        raise EvalError(
            f"The checkpoint could not name its `{name}`, so that cannot be found again here. Use "
            "`trainer.validate(module, ckpt_path=...)` with the callback that training had, which restores it too. In "
            f"later fits, make it a method of the module and name that in `{name}`."
        )
    if path is not None and not is_trusted and not stays_in_users_code(path, module):
        raise EvalError(f"The checkpoint's {name} {path!r} is not a submodule or your own code. {_IF_YOUR_OWN}")
    return imported(name, path)


def _normalizer_in(state: State) -> State:
    normalizer: State | None = state["normalizer"]
    if normalizer is None:
        raise EvalError("The checkpoint holds no normalizer, since the callback was given none.")
    return normalizer


def _state_in(checkpoint: Checkpoint, prefix: str) -> State:
    states = stored_states(checkpoint if isinstance(checkpoint, Mapping) else _read(checkpoint))
    if prefix not in states:
        found = f" It has {', '.join(map(repr, states))}." if states else " It was saved without RLEvalCallback."
        raise EvalError(f"The checkpoint has no evaluation state under the prefix {prefix!r}.{found}")
    state = states[prefix]
    if not isinstance(checkpoint, Mapping):
        for path in import_paths([entries_of(state, part) for part in PARTS]):
            raise EvalError(f"{checkpoint} would give your code the import path {path!r}. {_IF_YOUR_OWN}")
    return state


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    try:
        return checkpoint_files.read(path, _IF_YOUR_OWN)
    except EvalError as error:
        raise EvalError(f"{path} cannot be opened. {error}") from error.__cause__
