"""Notice whether anybody draws from a shared generator while episodes are played."""

from collections.abc import Sequence

from rl_eval_callback.support.generators import Generator, generator_fingerprint


class GlobalDraws:
    """Compares the generators' states around each stretch of steps. Resets seed them, so it pauses for those.

    It cannot tell the policy's draws from the env's, but it costs a step nothing.
    """

    def __init__(self, own: Sequence[Generator]) -> None:
        """`own` are the policy's generators."""
        self._own = own
        self._before: list[object] | None = None
        self.were_made = False

    def resume(self) -> None:
        if self._before is None:
            self._before = generator_fingerprint(self._own)

    def pause(self) -> None:
        if self._before is not None:
            self.were_made |= self._before != generator_fingerprint(self._own)
            self._before = None
