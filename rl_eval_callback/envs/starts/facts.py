"""What is known of an env. A probe finds it before the first episode, and only the audit revises it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from rl_eval_callback.support.entries import Path


class Starts(Enum):
    """What decides where an episode starts."""

    RESET_SEED = auto()
    FACTORY_SEED = auto()
    SEQUENCE = auto()
    """Resets alone change the env, and alike in each new one: it has a list, a counter or a generator of its own."""
    CHANCE = auto()


@dataclass(frozen=True)
class Facts:
    """How an env starts its episodes, and how far it can be reused.

    A revision only turns a flag on, or gives up `RESET_SEED`. So there are only a few in an env's life.
    """

    starts: Starts
    observation_space: Any
    action_space: Any
    """Both spaces are those of one row after a reset, where some envs make them. None if undeclared."""
    counts_resets: bool = False
    """Whether a reset changes its attributes, so that a sequence may yet show in its steps."""
    drawn_from: tuple[Path, ...] = ()
    """The paths of its own generators that each reset advances, whatever the seed."""
    info_repeats: bool = False
    """Whether new envs agree on the info of their resets, so that it tells one start from another."""

    wears: bool = False
    """Whether its steps or its factory's seed change it for good, so that each episode needs a new env."""
    hides_its_place: bool = False
    """Whether a `Bookmark` is not enough to bring it back to a point of its sequence."""
    draws_globally: bool = False
    """Whether its steps take from the global generators, so that each episode needs their state to itself."""
    may_draw_unseen: bool = False
    """Whether somebody has drawn from them during a stretch of steps, so that each step has to be watched."""
    is_noisy: bool = False
    """Whether not even a new env repeats an episode, so that a replay proves nothing."""
