"""Is our action the one that training would have sent to its env without its exploration noise?"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from rl_eval_callback.checks.recording import Expected
from rl_eval_callback.checks.recording.noiseless import Exit, Quiet
from rl_eval_callback.policies.trials import agree
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

_STEPS_FOR_A_MAP, _FEWEST_POINTS = 10, 4
_AGREEMENTS, _MISMATCHES, _MOST_STEPS = 7, 3, 30


class RecordedStep(NamedTuple):
    exits: list[Exit]
    sent: Array
    """What the env was given, as `[rows, values]`."""


class LinearMap(NamedTuple):
    """What happens to a tensor between leaving torch and reaching the env: a line for each value of an action."""

    slope: Array
    offset: Array
    lowest: Array
    highest: Array
    """The line was seen to hold from `lowest` to `highest`."""

    def nearest(self, values: torch.Tensor, ours: Array) -> Array:
        """The action nearest to ours among those that it may make of these values. NaN where no line is known."""
        rows = trees.flat_values(values).reshape(-1, len(self.slope))
        # Beyond what was seen, the line may go on or be clipped.
        ends = [self.slope * each + self.offset for each in (rows, rows.clip(self.lowest, self.highest))]
        return ours.clip(np.minimum(*ends), np.maximum(*ends))


class SameAction:
    """Finds the tensor that becomes training's action, and then compares ours with its noiseless values."""

    def __init__(self, space: spaces.Space[object], rows: int, size: int) -> None:
        """`size` is how many values the actions of all rows have."""
        self._rows, self._size = rows, size
        self._bounds = (space.low.ravel(), space.high.ravel()) if isinstance(space, spaces.Box) else None
        self._steps: deque[RecordedStep] = deque(maxlen=_STEPS_FOR_A_MAP)
        self.has_agreed = self._is_refused = False
        self.reopen()

    @property
    def is_open(self) -> bool:
        """Whether more steps are wanted."""
        return not self._is_refused and self._steps_left > 0 and self._agreements < _AGREEMENTS

    @property
    def wants_our_answer(self) -> bool:
        return self.is_open and bool(self._ways)

    @property
    def is_in_doubt(self) -> bool:
        return self.is_open and self._mismatches > 0

    def reopen(self) -> None:
        self._steps.clear()
        self._ways: list[tuple[Quiet, LinearMap]] = []
        self._steps_left, self._agreements, self._mismatches = _MOST_STEPS, 0, 0

    def add(self, exits: list[Exit], action: Tree) -> None:
        self._steps_left -= 1
        if (sent := trees.flat_values(action)).size == self._size and not self._size % self._rows:
            self._steps.append(RecordedStep(exits, sent.reshape(self._rows, -1)))
        else:
            self._steps.clear()
        self._ways = ways_to_the_env(self._steps, self._bounds) if len(self._steps) == _STEPS_FOR_A_MAP else []

    def compare(self, expected: Expected) -> str | None:
        """Compare the latest step with what we expected, and return the refusal once there is enough evidence."""
        if expected.action is None:
            return None
        ours, differences = self._clipped(expected.action.reshape(self._rows, -1)), []
        for quiet, mapping in self._ways:
            is_coarse = any(trees.is_half_precision(each.values) for each in quiet.sources)
            if not _is_from(quiet, expected, 3e-2 if is_coarse else 1e-5) or (is_coarse and self._bounds is None):
                return None
            theirs = [self._clipped(mapping.nearest(values, ours)) for values in quiet.values]
            slack = (1e-1 if is_coarse else 1e-4) * max(np.abs(ours).max(), 0.1) * (self._bounds is not None)
            if np.isnan(theirs).all():
                return None
            if not all((np.abs(each - ours) > slack).any() for each in theirs):
                self._agreements += 1
                self.has_agreed = True
                return None
            differences.append(_refusal(theirs[-1], ours, quiet, mapping))
        self._mismatches += 1
        self._is_refused = self._mismatches == _MISMATCHES
        return differences[-1] if self._is_refused else None

    def _clipped(self, actions: Array) -> Array:
        """The actions within their bounds. Whether training clips is for the `clipping` check to say."""
        return actions if self._bounds is None else actions.clip(*self._bounds)


def ways_to_the_env(steps: Sequence[RecordedStep], bounds: tuple[Array, Array] | None) -> list[tuple[Quiet, LinearMap]]:
    """The latest step's exits that have become the action in the same way at every step."""
    ways, sent = [], np.concatenate([step.sent for step in steps])
    for exits in zip(*(step.exits[::-1] for step in steps), strict=False):
        quiets = [each.quiet for each in exits if each.quiet and each.quiet.sources]
        if len(quiets) == len(exits) and len({each.constants for each in quiets}) == 1:
            left = trees.flat_values([each.values for each in exits]).reshape(sent.shape)
            if mapping := _linear_map(left, sent, bounds):
                ways.append((quiets[-1], mapping))
    return ways


def _linear_map(left: Array, sent: Array, bounds: tuple[Array, Array] | None) -> LinearMap | None:
    ones = np.ones(sent.shape[1])
    if np.allclose(left if bounds is None else left.clip(*bounds), sent, 1e-6, 1e-7) or np.array_equal(left, sent):
        return LinearMap(ones, 0 * ones, -np.inf * ones, np.inf * ones)
    lines = [_line(*columns) for columns in zip(left.T, sent.T, strict=True)] if bounds is not None else [None]
    return None if None in lines else LinearMap(*np.array(lines).T)


def _line(left: Array, sent: Array) -> tuple[float, ...] | None:
    """Fit one value's line, as the fields of a `LinearMap`. None if there is noise or a curve in between."""
    is_unclipped = (sent > sent.min()) & (sent < sent.max())
    x, y = left[is_unclipped], sent[is_unclipped]
    if len(np.unique(x)) < _FEWEST_POINTS:
        return (np.nan,) * 4
    slope = ((x - x.mean()) * (y - y.mean())).sum() / ((x - x.mean()) ** 2).sum()
    offset = y.mean() - slope * x.mean()
    is_exact = np.abs(slope * x + offset - y).max() < 1e-6 * np.abs(y).max()
    return (slope, offset, x.min(), x.max()) if is_exact else None


def _is_from(quiet: Quiet, ours: Expected, tolerance: float) -> bool:
    """Whether our own layer outputs made it. That fails for other weights, a memory, dropout or one head of several."""
    if {each.layer for each in quiet.sources} < ours.last_layers:
        return False
    outputs = ours.outputs
    return all(each.layer in outputs and agree(outputs[each.layer], each.values, tolerance) for each in quiet.sources)


def _refusal(theirs: Array, ours: Array, quiet: Quiet, mapping: LinearMap) -> str:
    changes = list(quiet.changes)
    slope, offset = (each[~np.isnan(mapping.slope)] for each in (mapping.slope, mapping.offset))
    if not np.allclose([slope - 1, offset], 0, atol=1e-4):
        line = f"{_numbers(slope)} * action + {_numbers(offset)}".replace("+ -", "- ").removesuffix(" + 0")
        changes.append(f"`{line}` outside torch")
    differs = np.abs(np.nan_to_num(theirs - ours)).ravel().argsort()[::-1][:3]
    return (
        f"For the same observation, and without its exploration noise, training would send its env "
        f"{_numbers(theirs.ravel()[differs])} where we send {_numbers(ours.ravel()[differs])}. "
        + (f"After its last layer it applies {', then '.join(changes[-4:])}. " if changes else "")
        + "Write a method of the module that acts as training does but without the noise, and name it in `policy`."
    )


def _numbers(values: Array) -> str:
    texts = [f"{round(each, 4) + 0:.4g}" for each in values[:3]]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
