"""Find our state in a checkpoint, and bring it to today's format. `docs/checkpoints.md` describes each format."""

from collections.abc import Mapping
from typing import Any

from rl_eval_callback.checkpoints.data.encoding import Encoder
from rl_eval_callback.checkpoints.data.measuring import measure
from rl_eval_callback.errors import EvalError

FORMAT = 3
CALLED = "called"
"""The `kind` of a normalizer that is a module, an object or a function."""

State = Mapping[str, Any]


def state_key(prefix: str) -> str:
    return f"RLEvalCallback{ {'prefix': prefix}!r}"


def stored_states(checkpoint: Mapping[str, Any]) -> dict[str, State]:
    """The state of each evaluation callback, by prefix."""
    callbacks = checkpoint.get("callbacks", {})
    states = (migrated(state) for key, state in callbacks.items() if str(key).startswith("RLEvalCallback{"))
    return {state["prefix"]: state for state in states}


def migrated(state: State) -> State:
    if state.get("format") == 1:
        state = _from_format_1(state)
    if state.get("format") == 2:
        state = _from_format_2(state)
    if state.get("format") != FORMAT:
        raise EvalError(
            f"The checkpoint's evaluation state has format {state.get('format')!r}, and this release reads up to "
            f"{FORMAT}. Upgrade rl_eval_callback."
        )
    return state


def _from_format_1(state: State) -> State:
    """Migrate to format 2. Format 1 never clipped actions, and played sampling policies 32 rows at a time."""
    if not (settings := state["settings"])["deterministic"] and settings["num_envs"] is None:
        state = {**state, "settings": {**settings, "num_envs": min(settings["num_episodes"], 32)}}
    return {**state, "format": 2, "clips": False, "best_success": None, "pending": []}


def _from_format_2(state: State) -> State:
    """Migrate to format 3. Format 2 had an entry for each array or number, and its paths started at the policy."""
    state = dict(state)
    if (normalizer := state.get("normalizer")) is not None and normalizer["kind"] == CALLED:
        state["normalizer"] = {"kind": CALLED, "values": _entries(normalizer["values"])}
    learned = {path: each | {"from_module": False} for path, each in _entries(state.get("policy_arrays", {})).items()}
    return state | {
        "format": 3,
        "policy_arrays": learned,
        "memory": [],
        "unplaced": {},
        "sample": None,
        "opening": None,
    }


def _entries(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {path: _entry(each) for path, each in values.items()}


def _entry(tagged: Mapping[str, Any]) -> dict[str, Any]:
    ((form, stored),) = tagged.items()
    value = stored.numpy()[()] if form == "array" else stored
    original = {id(value)} if form == "tensor" else ()
    return {"value": Encoder(original)(value), "digest": measure(value).digest, "resumes": "always"}
