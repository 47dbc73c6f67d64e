"""Does training clip its actions? We read that from what its env receives, or else see whether it changes the score."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from rl_eval_callback.errors import Finding
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

UNDECIDED = (
    "The policy's actions leave the action space and were played unclipped, since training's were never seen at its "
    "bounds. Pass `clip_actions=True` if training clips its actions, and `clip_actions=False` if not."
)
_ENOUGH_VALUES, _ENOUGH_STEPS = 12, 4


def clipping_matters(repeats: Callable[[bool], bool], is_seeded: bool) -> Finding | str | None:
    """Return a finding if clipping changes the score, None if it does not, and a note if that cannot be told.

    `repeats(clips)` plays some episodes again, and says whether they earn the same.
    """
    advice = "Pass `clip_actions=True` if training clips its actions to the bounds, and `clip_actions=False` if not."
    if is_seeded and repeats(True):
        return None
    if is_seeded and repeats(False):
        message = f"The policy's actions leave the action space, and clipping them changes the score. {advice}"
        return Finding("clipping", message)
    return f"The policy's actions leave the action space, and are played unclipped. {advice}"


class Clipping:
    """Learns from the actions that training sends to its env whether it clips them."""

    def __init__(self, space: spaces.Box) -> None:
        self._low, self._high = space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32)
        self._steps_on_a_bound = self._steps_inside = 0
        self._steps_ours_left = self._ours_left = self._ours_clipped = self._ours_same_side = 0
        self._ours_went_far = False
        self.clips: bool | None = None

    @property
    def explains_our_actions(self) -> bool:
        """Whether we know what training does where our own action is out of bounds."""
        return self.clips is False or self._ours_clipped >= _ENOUGH_VALUES // 4

    def add(self, action: Tree, ours: Array | None) -> None:
        """Take in one of training's actions. `ours` is what we would have played in its place, if that is known."""
        theirs, low, high = trees.flat_values(action).astype(np.float32), self._low, self._high
        if theirs.size % low.size or self.clips is False:
            return
        theirs = theirs.reshape(-1, low.size)
        on_a_bound = (theirs == low) | (theirs == high)
        self._steps_on_a_bound += bool(on_a_bound.any())
        self._steps_inside += not on_a_bound.all()
        if ((theirs < low) | (theirs > high)).any():
            self.clips = False
        elif self._steps_on_a_bound >= 2 and self._steps_inside:  # Noisy actions pile up there, and never pass.
            self.clips = True
        if ours is not None and self.clips is not False:
            ours = ours.reshape(-1, low.size)
            self._compare(theirs[: len(ours)], ours.astype(np.float32))

    def refusal(self) -> str | None:
        """The refusal, if training follows our action's direction but stays inside the bounds without touching them."""
        left = self._ours_left
        enough = left >= _ENOUGH_VALUES and self._steps_ours_left >= _ENOUGH_STEPS and self._ours_went_far
        if not enough or self.clips is False or self._ours_clipped > 0.1 * left or self._ours_same_side < 0.95 * left:
            return None
        return (
            "Our actions leave the action space, while training's stay inside it without being clipped, so training "
            "squashes or rescales them. Write a method of the module that does the same, and name it in `policy`."
        )

    def _compare(self, theirs: Array, ours: Array) -> None:
        above, below = ours > self._high, ours < self._low
        if (left := above | below).any():
            clipped, middle = ours.clip(self._low, self._high), self._low / 2 + self._high / 2
            self._steps_ours_left += 1
            # Noise that drifts can keep an action inside for long, if it is only just outside.
            self._ours_went_far |= bool((np.abs(ours - clipped) > (self._high - self._low) / 4).any())
            self._ours_left += int(left.sum())
            self._ours_clipped += int((left & (theirs == clipped)).sum())
            self._ours_same_side += int(((above & (theirs > middle)) | (below & (theirs < middle))).sum())
            if (theirs == clipped)[left].all() and np.allclose(theirs, clipped, 1e-4, 1e-5):
                self.clips = True
