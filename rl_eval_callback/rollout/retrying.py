"""The one place where an evaluation starts over."""

from collections.abc import Callable
from typing import TypeVar

from rl_eval_callback.errors import EvalError, StartOver

T = TypeVar("T")

_LESSONS_OF_A_POLICY, _LESSONS_OF_AN_ENV = 16, 8
"""The most times that a policy, and each env, may raise `StartOver`. Each time rules out one guess for good."""


def until_settled(attempt: Callable[[], T], envs: int = 1) -> T:
    """Call `attempt` until it does not raise `StartOver`. `envs` is how many tasks or workers may each raise it."""
    tries, reason = _LESSONS_OF_A_POLICY + envs * _LESSONS_OF_AN_ENV, ""
    for _ in range(tries):
        try:
            return attempt()
        except StartOver as lesson:
            reason = str(lesson)
    raise EvalError(
        f"The evaluation started over {tries} times, so the env or the policy behaves otherwise at each try. Let both "
        f"depend only on their seeds and inputs. {reason}".rstrip()
    )
