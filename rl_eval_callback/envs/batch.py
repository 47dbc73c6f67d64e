"""What is asked of a family of batched envs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any


class Batch(ABC):
    """An env that gives tensors is given tensors, on the same device."""

    kind = "one batched env"
    count: int
    action_space: Any
    needs_rebuilding = False
    """Whether the env is known not to start afresh at a seeded reset."""
    ignores_seed = False
    """Whether the env is known to take its seed only when it is built."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @staticmethod
    @abstractmethod
    def recognises(env: Any) -> bool: ...

    @abstractmethod
    def enter(self, stack: ExitStack) -> None:
        """Make the env ready for an evaluation; the stack undoes it."""

    @abstractmethod
    def reset(self, seed: int) -> tuple[Any, Any]:
        """Reset every row. Gives the observations and the info."""

    @abstractmethod
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Observations, raw rewards, terminated, truncated and info. Rows that have finished must bear it."""

    @abstractmethod
    def render(self, row: int) -> Any: ...

    def masks(self) -> Any:
        """The legal actions, where they are not in `info["action_mask"]`; else None."""
        return None

    def totals(self) -> tuple[Sequence[float], Sequence[int]] | None:
        """The round's returns and lengths, for an env whose steps do not show the raw reward."""
        return None
