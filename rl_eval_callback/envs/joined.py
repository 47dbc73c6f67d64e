"""A batch whose rows belong to other batches: those of several tasks, or of several workers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, EnvBatch
from rl_eval_callback.results import Ending
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree


class JoinedEnvs(EnvBatch):
    """The base of such batches, which puts each part's values into that part's rows."""

    @abstractmethod
    def ask_row(self, method: str, row: int) -> Any:
        """Call that method of the row's own batch, with the row's number there."""

    def render(self, row: int) -> Any:
        return self.ask_row("render", row)

    def start_timing(self, row: int) -> None:
        self.ask_row("start_timing", row)

    def stop_timing(self, row: int) -> float:
        return float(self.ask_row("stop_timing", row))

    def begin_step(self, actions: Actions, step: Step) -> None:
        step.action, step.unclipped = trees.map_leaves(trees.to_numpy, actions[:2])
        step.reward, step.ended = np.zeros(self.rows), {}

    def join_endings(self, step: Step, ended: Mapping[int, Ending], rows: Sequence[int]) -> None:
        """Add a part's endings to the step. `rows` gives our row for each of the part's."""
        step.ended |= {rows[row]: how for row, how in ended.items()}

    def joined(self, batch: Tree, values: Tree, rows: Sequence[int]) -> Tree:
        """Write these values into these rows of the batch, and give it. A batch of None is made first.

        Idle rows repeat a real value, so that the policy never sees an impossible one.
        """
        where = slice(rows.start, rows.stop) if isinstance(rows, range) else rows

        def put(whole: Array, part: Array) -> Array:
            if isinstance(whole, list):
                for row, value in zip(rows, part, strict=True):
                    whole[row] = value
                return whole
            if isinstance(whole, np.ndarray) and whole.dtype != part.dtype:  # It may reset to integers.
                whole = whole.astype(np.result_type(whole, part))
            whole[where] = part
            return whole

        return trees.map_together(put, trees.take(values, [0] * self.rows) if batch is None else batch, values)
