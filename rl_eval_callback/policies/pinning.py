"""Hold still the statistics that a normalizer, or a policy, would update as it is called."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import attributes_of, is_a, patched
from rl_eval_callback.isolation.reach import Reach
from rl_eval_callback.isolation.state import SavedState, Slot

_SWITCHES = {
    **dict.fromkeys(("training", "update", "updating", "update_stats", "update_running_mean", "update_enabled"), False),
    **dict.fromkeys(("frozen", "is_frozen", "freeze"), True),
}
_NORMALIZER_NAME = re.compile(r"normali[sz]|norm$|running_?(mean|stat)|mean_?std|scaler|rms$|welford", re.IGNORECASE)
_MEAN_NAMES = frozenset({"mean", "_mean", "running_mean", "obs_mean"})
_STATISTIC_NAME = re.compile(r"(^|[_.'])(mean|var|variance|m2|sum)($|[_'])", re.IGNORECASE)


def holds_statistics(path: str, holder: Any) -> bool:
    if _NORMALIZER_NAME.search(type(holder).__name__) or _NORMALIZER_NAME.search(path.rpartition(".")[2]):
        return True
    return mean_of(holder) is not None and not is_a(holder, "LightningModule")


def mean_of(holder: Any) -> Any:
    """The array that a normalizer would subtract, if the holder has one."""
    attributes = attributes_of(holder)
    arrays = {**attributes, **attributes.get("_buffers", {})}.items()
    means = (value for name, value in arrays if name in _MEAN_NAMES and isinstance(value, trees.ARRAYS))
    return next((mean for mean in means if not trees.is_lazy(mean)), None)


def switch_off_updates(reach: Reach, stack: ExitStack) -> None:
    """Use each switch there is, until the stack closes."""
    for path, holder in reach.objects.items():
        for name, value in list(attributes_of(holder).items()):
            if isinstance(value, bool) and value is not _SWITCHES.get(name.lstrip("_"), value):
                stack.enter_context(patched(holder, name, not value))
        freezes = callable(getattr(type(holder), "freeze", None)) and not is_a(holder, "LightningModule")
        if freezes and holds_statistics(path, holder):
            stack.callback(SavedState(Reach({path: holder.freeze})).restore)
            holder.freeze()


def is_uninitialised(reach: Reach, blank_buffers: bool) -> bool:
    """Lazy parameters; with `blank_buffers`, also statistics that appear at first use."""
    if any(trees.is_lazy(tensor) for tensor in reach.tensors()):
        return True
    return blank_buffers and any(
        value is None and _STATISTIC_NAME.search(name)
        for path, holder in reach.objects.items()
        if holds_statistics(path, holder) and not type(holder).__module__.startswith("torch.")
        for name, value in {**attributes_of(holder), **getattr(holder, "_buffers", {})}.items()
    )


class Pins:
    """Finds the state that moves during trial calls, and puts it back after every later call."""

    def __init__(self, reach: Reach, normalizer_reach: Reach | None) -> None:
        self._reach = reach
        self._normalizer_reach = normalizer_reach
        self._state = SavedState(reach)
        self._unexplained: list[tuple[Slot, Slot]] = []
        self.pinned: list[Slot] = []

    def restore_everything(self) -> None:
        self._state.restore()

    def restore(self) -> None:
        for slot in self.pinned:
            slot.restore()

    def after_first_call(self) -> list[Slot]:
        """Pins the statistics that moved, and gives whatever else did."""
        moved = [slot for slot in self._state.slots() if slot.moved()]
        self._pin(slot.owner for slot in moved if self._is_statistic(slot))
        self._unexplained = [(slot, slot.copy()) for slot in moved if slot not in self.pinned and _holds_arrays(slot)]
        self.restore()
        return [slot for slot in moved if slot not in self.pinned]

    def after_second_call(self, rows: int) -> bool:
        """The same input again rewrites a cache with the same value; what moves on is pinned too. Says if any did."""
        accumulating = [slot for slot, after_first in self._unexplained if after_first.moved()]
        for slot in accumulating:
            shapes = [leaf.shape for _, leaf in trees.leaves(slot.value)]
            if isinstance(slot.value, deque) or any(len(shape) > 1 or shape[:1] == (rows,) for shape in shapes):
                raise EvalError(
                    f"The policy keeps state between calls in `{slot.name}`, and we cannot blank it for each "
                    "episode. Pass a function `policy(obs, state) -> (action, state)`; `state` is None at the start."
                )
        self._pin(slot.owner for slot in accumulating)
        self.restore()
        return bool(accumulating)

    def refuse_early_update(self, trace: Callable[[Any], list[Any]], observations: Any) -> None:
        """An update that comes before the answer lets other rows change the first row's answer."""
        if not any(map(_holds_arrays, self.pinned)):
            return
        traces, moving = [], []
        for disturb in (trees.copy_leaf, lambda leaf: disturbed(leaf, 1, 1000)):
            traces.append(trace(trees.map_leaves(disturb, observations)))
            moving = [slot for slot in self.pinned if slot.moved()]
            self.restore()
        if not trees.same(*traces):
            raise EvalError(
                f"The normalizer updates {_names(moving)} before it answers, even in eval mode, so it cannot be "
                "frozen. Make it skip the update when `self.training` is false, or give it an `update=False` argument."
            )

    def refuse_late_movement(self) -> None:
        """For statistics that are updated only now and then."""
        moved = [slot for slot in self._state.slots() if self._is_statistic(slot) and slot.moved()]
        if any(map(_holds_arrays, moved)):
            raise EvalError(
                f"The normalizer updated {_names(moved)} during the evaluation. Make it skip the update when "
                "`self.training` is false."
            )

    def _pin(self, owners: Iterable[str]) -> None:
        owners = {*owners, *(slot.owner for slot in self.pinned)}
        self.pinned = [slot for slot in self._state.slots() if slot.owner in owners]

    def _is_statistic(self, slot: Slot) -> bool:
        holder = self._reach.objects.get(slot.owner)
        if holder is None:
            return slot.owner.startswith("normalizer") or bool(_STATISTIC_NAME.search(slot.name))
        if self._normalizer_reach is not None and holder in self._normalizer_reach:
            return not is_a(holder, "LightningModule") or bool(_STATISTIC_NAME.search(slot.name))
        return holds_statistics(slot.owner, holder)


def _holds_arrays(slot: Slot) -> bool:
    value = list(slot.value) if isinstance(slot.value, deque) else slot.value
    return isinstance(value, float) or trees.first_leaf(value) is not None


def _names(slots: list[Slot]) -> str:
    return ", ".join(f"`{slot.name}`" for slot in slots)


def disturbed(leaf: Any, first_row: int, factor: float) -> Any:
    """Other observations from that row on. A factor of 1000 shows in the statistics of a billion samples."""
    leaf = trees.copy_leaf(leaf)
    if leaf.is_floating_point() if isinstance(leaf, torch.Tensor) else leaf.dtype.kind == "f":
        leaf[first_row:] = (abs(leaf[first_row:]) + 1) * factor
    elif leaf.dtype is torch.uint8 or leaf.dtype == np.uint8:
        leaf[first_row:] = 255 - leaf[first_row:]
    return leaf
