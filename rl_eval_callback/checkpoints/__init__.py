"""Our state in a Lightning checkpoint: tensors and builtins only. `docs/architecture.md` gives the format."""

import os
from collections.abc import Mapping
from typing import Any

from rl_eval_callback.checkpoints import checkpoint_files, stored_values
from rl_eval_callback.errors import EvalError
from rl_eval_callback.normalizers import normalizer_of, stored_statistics
from rl_eval_callback.normalizers.called import entry_point
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.policies.copying.tensors import Replacements

FORMAT = 2
CALLED = "called"
"""The `kind` of a normalizer that is a module, an object or a function."""

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]
State = Mapping[str, Any]


def state_key(prefix: str) -> str:
    return f"RLEvalCallback{ {'prefix': prefix}!r}"


def migrated(state: State) -> State:
    """In today's format."""
    if state.get("format") == 1:  # It never clipped actions, and it played sampling policies 32 rows at a time.
        if not (settings := state["settings"])["deterministic"] and settings["num_envs"] is None:
            state = {**state, "settings": {**settings, "num_envs": min(settings["num_episodes"], 32)}}
        state = {**state, "format": 2, "clips": False, "best_success": None, "pending": []}
    if state.get("format") != FORMAT:
        raise EvalError(
            f"The checkpoint's evaluation state has format {state.get('format')!r}, and this release reads up to "
            f"{FORMAT}. Upgrade rl_eval_callback."
        )
    return {"policy_arrays": {}, **state}


def stored_states(checkpoint: Mapping[str, Any]) -> dict[str, State]:
    """The state of each evaluation callback, by prefix."""
    callbacks = checkpoint.get("callbacks", {})
    states = (migrated(state) for key, state in callbacks.items() if str(key).startswith("RLEvalCallback{"))
    return {state["prefix"]: state for state in states}


def normalizer_state(named: object, replacements: Replacements) -> dict[str, Any] | None:
    normalizer = normalizer_of(named)
    if isinstance(normalizer, EnvStatistics):
        return normalizer.state()
    return (
        None
        if normalizer is None
        else {"kind": CALLED, "values": stored_values.values_of(normalizer.live, replacements)}
    )


def load_normalizer(checkpoint: Checkpoint, prefix: str = "eval") -> EnvStatistics:
    """The training env's observation statistics, frozen as of that checkpoint.

    Call it on raw observations, or pass it as `normalizer`. `checkpoint` is a path or a loaded checkpoint.
    """
    statistics = stored_statistics(_stored_normalizer(checkpoint, prefix))
    if statistics is None:
        raise EvalError(
            "This normalizer is an object of your own class. Build one, and fill it with "
            "`restore_normalizer(checkpoint, normalizer)`."
        )
    return statistics


def restore_normalizer(checkpoint: Checkpoint, target: object, prefix: str = "eval") -> None:
    """Put the checkpoint's statistics back into a training env, or into a normalizer of the class that was named."""
    stored = _stored_normalizer(checkpoint, prefix)
    if (statistics := stored_statistics(stored)) is not None:
        statistics.restore(target)
    else:
        stored_values.restore(stored["values"], entry_point(target))


def _stored_normalizer(checkpoint: Checkpoint, prefix: str) -> State:
    states = stored_states(checkpoint if isinstance(checkpoint, Mapping) else _read(checkpoint))
    if prefix not in states:
        found = f" It has {', '.join(map(repr, states))}." if states else " It was saved without RLEvalCallback."
        raise EvalError(f"The checkpoint has no evaluation state under the prefix {prefix!r}.{found}")
    normalizer: State | None = states[prefix]["normalizer"]
    if normalizer is None:
        raise EvalError("The checkpoint holds no normalizer, since the callback was given none.")
    return normalizer


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    advice = "If the file is your own, pass `torch.load(path, weights_only=False)` in place of its path."
    try:
        return checkpoint_files.read(path, advice)
    except EvalError as error:
        raise EvalError(f"{path} cannot be opened. {error}") from error.__cause__
