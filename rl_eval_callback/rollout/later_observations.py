"""Keep a few observations from later steps, since a policy may treat them otherwise than the first ones."""

from collections import deque
from contextlib import suppress

from rl_eval_callback.actor import Step
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree

_STEPS_TO_KEEP = 3


class LaterObservations(Observer):
    """Copies two rows at steps 2, 4, 8 and so on, and keeps the latest of these batches."""

    def __init__(self) -> None:
        self.batches: deque[Tree] = deque(maxlen=_STEPS_TO_KEEP)
        self._steps, self._next = 0, 2

    def before_act(self, step: Step) -> None:
        self._steps += 1
        if self._steps == self._next:
            self._next *= 2
            rows = list(step.playing)
            with suppress(Exception):  # A batched env may give an entry that has no row axis.
                self.batches.append(trees.take(step.observation, [rows[0], rows[-1]]))
