"""Call the policy on one half of the rows while workers step the other half."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.errors import StartOver


def take_turns(loops: Sequence[Iterator[None]]) -> None:
    """Run the loops in turn until all have ended. Each pauses whenever it would wait for its workers."""
    for _ in zip_longest(*loops):
        pass


class DoubleBuffering:
    """Chooses between one loop over all rows and two over half of them. No bit depends on the choice."""

    def __init__(self) -> None:
        self._seconds_a_step = {1: 0.0}
        """The measured seconds of a step, for each number of loops that is worth a try."""

    @property
    def loops(self) -> int:
        return min(self._seconds_a_step, key=self._seconds_a_step.__getitem__)

    def record(self, envs: EnvBatch, is_stateless: bool, seconds: float, steps: int) -> None:
        """Record how long scoring with `loops` took. Raises `StartOver` if the rows may not take turns after all."""
        loops = self.loops
        if loops == 2 and not is_stateless:
            del self._seconds_a_step[2]
            raise StartOver("The rows of this policy cannot take turns.")
        self._seconds_a_step[loops] = seconds / max(steps, 1)
        # Two loops call the policy twice as often, which can pay only if the envs take longer.
        if envs.independent and envs.rows % 2 == 0 and is_stateless and envs.waited_s > 0.6 * seconds:
            self._seconds_a_step.setdefault(2, 0.0)
