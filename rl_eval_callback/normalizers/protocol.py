"""What is asked of a normalizer, whether its statistics came out of an env or live in the user's own callable."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

from rl_eval_callback.support.foreign import Env
from rl_eval_callback.support.trees import Tree


class Normalizer(ABC):
    """Takes raw observations to those that the policy was trained on, and never updates."""

    description: str
    followed_by: tuple[str, ...] = ()
    """The wrappers that change training's observations further, after these statistics."""
    live: Any = None
    """The user's own callable, which is isolated along with the policy. None for a frozen copy."""

    @abstractmethod
    def __call__(self, observations: Tree) -> Tree:
        """Normalize raw observations, exactly as training would."""

    def install(self, env: Env, stack: ExitStack) -> bool:
        """Have the env's own normalizer apply these statistics until the stack closes. False if it cannot."""
        return False

    def probe_caller(self, env: Env) -> Env | None:
        """Try whether a wrapper of the env calls this normalizer, and give that wrapper.

        Its call cannot replace ours, since it is not frozen and may lack the latest statistics.
        """
        return None


class AppliedElsewhere(Normalizer):
    """A placeholder, which tells a worker that only steps envs that there is a normalizer."""

    def __call__(self, observations: Tree) -> Tree:
        return observations


class EnvStatistics(Normalizer):
    """A frozen copy of an env's statistics. It can be pickled, and training's later updates do not reach it."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The statistics as tensors and builtins, with a `kind` that says which class reads them."""

    @abstractmethod
    def restore(self, env: Env) -> None:
        """Give the statistics back to a training env, which goes on updating them."""

    @property
    @abstractmethod
    def samples(self) -> float:
        """How many observations they have counted."""
