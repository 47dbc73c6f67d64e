"""Does the training loop stretch the policy's action behind noise that we cannot replay, or repeat it?"""

import numpy as np
from gymnasium import spaces

from rl_eval_callback.checks.slope import ENOUGH_STEPS, STANDARD_ERRORS, slope_of
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree

_ENOUGH_CYCLES = 5


class Stretching:
    """Tests whether training's noisy actions are ours as they are, or ours mapped from [-1, 1] to the bounds."""

    def __init__(self, space: spaces.Box) -> None:
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self._can_show = space.is_bounded() and not (np.allclose(low, -1) and np.allclose(high, 1))
        self._middle, self._radius = (low / 2 + high / 2, high / 2 - low / 2) if self._can_show else (low, high)
        self.reopen()

    def reopen(self) -> None:
        self.is_open = self._can_show
        """Whether more steps could tell."""
        self._expected: list[Array] = []
        self._seen: list[Array] = []

    def add(self, action: Tree, ours: Array | None) -> str | None:
        """Take in one of training's actions with ours, and return the refusal once there is enough evidence."""
        theirs, size = trees.flat_values(action), self._middle.size
        if ours is None or ours.size != theirs.size:
            self.is_open = False
            return None
        # Further out, the loop may clip or squash, which also brings an action nearer the middle.
        rows = ours.reshape(-1, size)
        is_inside = (
            (np.abs(rows) <= 1) & ((self._radius >= 1) | (np.abs(rows - self._middle) < self._radius / 2))
        ).ravel()
        self._expected.append((self._middle + self._radius * rows - rows).ravel() * is_inside)
        self._seen.append((theirs - ours) * is_inside)
        if len(self._seen) < ENOUGH_STEPS:
            return None
        expected, seen = np.array(self._expected), np.array(self._seen)
        share, error = slope_of(expected, seen)
        self.is_open = share + 2 * error > 0.7 and len(self._seen) < 16 * ENOUGH_STEPS
        if share < max(0.7, STANDARD_ERRORS * error) or share > 1.3:
            return None
        # Strong noise in a small `Box`, and no action at all, are nearer the middle too.
        narrowest = self._radius.min()
        if narrowest < 1 and ((seen - expected)[expected != 0].std() > narrowest / 4 or abs(share - 1) > narrowest / 2):
            return None
        self.is_open = self._can_show = False
        return (
            "Training stretches the policy's action from [-1, 1] to the bounds of the action space, and we would not. "
            "Write a method of the module that does the same, and name it in `policy`."
        )


class Repeating:
    """Tests whether training calls its policy only every few steps, and repeats the action in between."""

    def __init__(self) -> None:
        self._action: int | None = None
        self._runs: list[int] = []

    @property
    def is_open(self) -> bool:
        """Whether the steps so far look like repetition, so that more are wanted."""
        return 0 < len(self._runs) <= _ENOUGH_CYCLES and 1 not in self._runs[:-1]

    def add(self, action: Tree, has_acted: bool) -> str | None:
        """Take in one of training's actions, and return the refusal once there is enough evidence."""
        before, self._action = self._action, trees.digest(action)
        if has_acted:
            self._runs.append(1)
        elif self._runs and before == self._action:
            self._runs[-1] += 1
        else:  # It explores in some other way.
            self._runs = []
        whole = self._runs[:-1]
        if not has_acted or len(whole) != _ENOUGH_CYCLES or len(set(whole)) > 1 or whole[0] == 1:
            return None
        return (
            f"Training plays each action for {whole[0]} steps, and we would call the policy at every step. Repeat it "
            "in a wrapper that the evaluation env has too."
        )
