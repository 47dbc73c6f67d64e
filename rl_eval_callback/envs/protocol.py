"""What the rollout loop asks of an env, whatever its family."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

from rl_eval_callback.errors import EvalError
from rl_eval_callback.results import Episode

OnStep = Callable[[Any], object]
Prepare = Callable[[Any, ExitStack], object]
"""Called with each env before it is played. What it puts on the stack is undone after the evaluation."""

UNSEEDED = (
    "The env ignores its reset seed, so evaluations do not share start states and their scores are noisier. Seed it "
    "in `reset`, or pass a factory that has a `seed` parameter."
)


class Actions(NamedTuple):
    """A batch of actions, and floats that are non-finite in each unsound row. Tensors, or arrays for a NumPy env."""

    values: Any
    evidence: Any


class Rows(Protocol):
    """A batch of constant size. Episode `i` is played in row `i % count`, from the seed `seed + i`."""

    env: Any
    """The env, or one of the envs, for looking at its wrappers."""
    kind: str
    count: int
    action_space: Any
    """Of one row; None if the env declares none."""
    step_limit: int | None
    independent: bool
    """Whether a row can start an episode while the others play on."""
    notes: set[str]
    """What the user should be told once."""

    def playing(self, prepare: Prepare, on_step: OnStep | None) -> AbstractContextManager[None]:
        """Surrounds one evaluation."""

    def start(self, episodes: Sequence[int]) -> None: ...

    def observations(self) -> Any: ...

    def masks(self) -> Any:
        """Each row's legal actions, or None if the env offers no mask."""

    def step(self, actions: Actions) -> Sequence[Episode]:
        """Step the rows that are playing, and give the records that are complete."""

    def running(self) -> dict[int, int]:
        """The steps taken so far in each episode that is being played, by its index."""

    def last_info(self) -> Any: ...

    def render(self, row: int) -> Any: ...

    def close(self) -> None: ...


def locate(index: int, first_seed: int, step: int) -> str:
    return f"episode {index} (seed {first_seed + index}), step {step}"


def non_finite_action(where: str) -> EvalError:
    return EvalError(
        f"The policy gave a non-finite action in {where}. Look for NaN in its weights, in the normalizer's "
        "statistics and in the observation."
    )


def non_finite_reward(where: str) -> EvalError:
    return EvalError(f"The env gave a non-finite reward in {where}. Reset it with that seed to find out why.")
