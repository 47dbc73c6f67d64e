"""The contract between a policy and the evaluation: an `Actor` is given a `Step` and returns actions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from rl_eval_callback.results import Ending


@dataclass(slots=True)
class Step:
    """One step of the whole batch. Each row of the batch plays one episode at a time.

    An `Actor` gets tensors on its own device. Inside the loop the same record holds the env's own values.

    Attributes:
        observation: What to act on, normalized.
        action: The previous action, as the env took it, also a random one. Zeros at an episode's first step.
        reward: The previous reward, of shape `[rows]`. Zeros at an episode's first step.
        time: The steps taken in each row's episode, of shape `[rows]`.
        info: One dict for each single env, or a batched env's own. From `reset` at an episode's first step.
        task: Each row's task name, or None.
    """

    observation: Any
    action: Any
    reward: Any
    time: Any
    info: Any
    task: Any = None
    mask: Any = None
    """Each row's legal actions, for a policy that asks for them."""
    earlier: list[Any] | None = None
    """The observations before this one, oldest first, if `n_obs_steps` asks for them."""
    playing: dict[int, int] = field(default_factory=dict)
    """The episode of each row that is not idle."""
    ended: dict[int, Ending] = field(default_factory=dict)
    """The rows whose episode ended on this step, and how."""
    unclipped: Any = None
    """The floats that the action was made from, before any clipping or argmax."""
    seed: Any = None
    """The seed of each row's episode."""


class Actor(ABC):
    """A policy that says how it is played, so that nothing has to be guessed.

    Episodes are played in rounds: all rows start together after `reset`, and a row that finishes early stays in the
    batch, idle, until the round is over. Both methods are also called a few times to check the set-up.
    """

    def reset(self) -> None:  # noqa: B027 (an actor without memory needs none)
        """Forget the episodes before."""

    @abstractmethod
    def act(self, step: Step) -> Any:
        """Return actions, logits or a distribution for the whole batch."""
