"""Our state in a Lightning checkpoint: tensors and builtins only. `docs/lightning.md` gives the format."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import attributes_of, is_a
from rl_eval_callback.isolation.reach import Reach
from rl_eval_callback.isolation.state import SavedState, Slot
from rl_eval_callback.normalizers import KINDS, take_statistics
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.policies.inputs import entry_point

FORMAT = 1
CALLED = "called"
"""The `kind` of a normalizer that is a module, an object or a function."""

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]


def state_key(prefix: str) -> str:
    return f"RLEvalCallback{ {'prefix': prefix}!r}"


def checked(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state.get("format") != FORMAT:
        raise EvalError(
            f"The checkpoint's evaluation state has format {state.get('format')!r}, and this release reads up to "
            f"{FORMAT}. Upgrade rl_eval_callback."
        )
    return state


def stored_states(checkpoint: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The state of each evaluation callback, by prefix."""
    states = (state for key, state in checkpoint.get("callbacks", {}).items() if str(key).startswith("RLEvalCallback{"))
    return {checked(state)["prefix"]: state for state in states}


def normalizer_state(normalizer: Any) -> dict[str, Any] | None:
    if (statistics := take_statistics(normalizer)) is not None:
        return statistics.state()
    if normalizer is None or is_a(normalizer, "VecNormalize"):
        return None
    values: dict[str, Any] = {}
    for slot in _slots(normalizer):
        value = slot.value
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            values[slot.name] = {"tensor": value.detach().to("cpu", copy=True)}
        elif isinstance(value, np.ndarray | np.number) and value.dtype.kind in "fiu":
            values[slot.name] = {"array": torch.tensor(np.array(value))}
        elif type(value) in (int, float):
            values[slot.name] = {"number": value}
    return {"kind": CALLED, "values": values}


def samples_seen(state: Mapping[str, Any]) -> float:
    """How many observations an env's statistics have counted; 0 for other kinds of normalizer."""
    counts = [entry["count"] for entry in state.get("moments", {}).values()]
    running = (entry for stage in state.get("stages", ()) for entry in stage["running"].items())
    return float(sum([*counts, *(value.sum() for name, value in running if name.startswith("count"))]))


def load_normalizer(checkpoint: Checkpoint, prefix: str = "eval") -> EnvStatistics:
    """The training env's observation statistics, frozen as of that checkpoint.

    Call it on raw observations, or pass it as `normalizer`. `checkpoint` is a path or a loaded checkpoint.
    """
    stored = _stored_normalizer(checkpoint, prefix)
    if stored["kind"] == CALLED:
        raise EvalError(
            "This normalizer is an object of your own class. Build one, and fill it with "
            "`restore_normalizer(checkpoint, normalizer)`."
        )
    return KINDS[stored["kind"]].from_state(stored)


def restore_normalizer(checkpoint: Checkpoint, target: Any, prefix: str = "eval") -> None:
    """Put the checkpoint's statistics back into a training env, or into a normalizer of the class that was named."""
    stored = _stored_normalizer(checkpoint, prefix)
    if stored["kind"] != CALLED:
        KINDS[stored["kind"]].from_state(stored).restore(target)
        return
    slots = {slot.name: slot for slot in _slots(target)}
    if missing := sorted(stored["values"].keys() - slots.keys()):
        raise EvalError(f"The checkpoint's normalizer has {', '.join(missing)}, which this one lacks.")
    for name, entry in stored["values"].items():
        ((form, value),) = entry.items()
        current = slots[name].value
        if form == "tensor" and isinstance(current, torch.Tensor):
            current.data = value.to(current.device, copy=True)
        else:
            slots[name].assign(value.numpy().copy()[()] if form == "array" else copy.deepcopy(value))


def _slots(normalizer: Any) -> list[Slot]:
    reach = Reach({"normalizer": entry_point(normalizer)})
    named = set(reach.names)
    # Also what only an update reads, such as the count. But a LightningModule's other state is its own business.
    reach.names.update(name for holder in reach.objects.values() for name in attributes_of(holder))
    return [
        slot
        for slot in SavedState(reach).slots()
        if not is_a(reach.objects.get(slot.owner), "LightningModule") or slot.name.rpartition(".")[2] in named
    ]


def _stored_normalizer(checkpoint: Checkpoint, prefix: str) -> Mapping[str, Any]:
    loaded = checkpoint if isinstance(checkpoint, Mapping) else torch.load(checkpoint, "cpu", weights_only=True)
    states = stored_states(loaded)
    if prefix not in states:
        found = f" It has {', '.join(map(repr, states))}." if states else " It was saved without RLEvalCallback."
        raise EvalError(f"The checkpoint has no evaluation state under the prefix {prefix!r}.{found}")
    if states[prefix]["normalizer"] is None:
        raise EvalError("The checkpoint holds no normalizer, since the callback was given none.")
    return states[prefix]["normalizer"]  # type: ignore[no-any-return]
