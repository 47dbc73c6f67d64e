"""What is asked of statistics that were taken out of a training env."""

from contextlib import ExitStack
from typing import Any, Protocol


class EnvStatistics(Protocol):
    """A frozen copy. It can be pickled, and training's later updates do not reach it."""

    @property
    def description(self) -> str: ...

    @property
    def followed_by(self) -> tuple[str, ...]:
        """The wrappers that change training's observations further, after these statistics."""

    def __call__(self, observations: Any) -> Any:
        """Normalize raw observations, exactly as the training env would."""

    def install(self, env: Any, stack: ExitStack) -> bool:
        """Lend the statistics to the env's own normalizer until the stack closes. False if it has none."""

    def restore(self, env: Any) -> None:
        """Give the statistics back to a training env, which goes on updating them."""

    def state(self) -> dict[str, Any]:
        """Tensors and builtins only, with the `kind` under which the reader is registered."""
