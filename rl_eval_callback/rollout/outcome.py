"""What a player sends back, across processes and ranks."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from rl_eval_callback.envs.task import Task
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.results import Episode


@dataclass(frozen=True)
class Recognised:
    """How the policy, the normalizer and the env were understood."""

    policy: str
    normalizer: str
    env: str
    rows: int
    step_limit: int | None
    replayable: bool
    """Whether an episode can be played again, for filming."""
    task: Task


@dataclass
class Outcome:
    episodes: list[Episode] = field(default_factory=list)
    recognised: Recognised | None = None
    notes: dict[str, str] = field(default_factory=dict)
    out_of_bounds: dict[int, float] = field(default_factory=dict)
    """The steps of each episode on which the action left a bounded `Box`. Empty for other action spaces."""
    steps: int = 0
    paths: set[int | None] = field(default_factory=set)
    """A digest of the observations if all episodes had the same ones, else None."""
    tried_clipping: bool = False
    videos: dict[int, bytes] = field(default_factory=dict)
    duration_s: float = 0.0


class RemoteTraceback(Exception):
    """The traceback from the worker or rank where the error happened."""


@dataclass(frozen=True)
class Failure:
    """An error as text, since the user's exceptions may not survive pickling."""

    message: str
    trace: str
    kind: type[EvalError] = EvalError

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        message = str(error) if isinstance(error, EvalError) else f"The evaluation raised {quote(error)}"
        return cls(
            message,
            "".join(traceback.format_exception(error)),
            type(error) if isinstance(error, EvalError) else EvalError,
        )

    def error(self) -> EvalError:
        error = self.kind(self.message)
        error.__cause__ = RemoteTraceback(f"\n{self.trace}")
        return error


def merge(parts: Sequence[Outcome | Failure]) -> Outcome:
    """Raises the first failure."""
    merged = Outcome()
    for part in parts:
        if isinstance(part, Failure):
            raise part.error()
        merged.episodes += part.episodes
        merged.recognised = merged.recognised or part.recognised
        merged.notes |= part.notes
        merged.out_of_bounds |= part.out_of_bounds
        merged.steps += part.steps
        merged.paths |= part.paths
        merged.tried_clipping |= part.tried_clipping
        merged.videos |= part.videos
        merged.duration_s = max(merged.duration_s, part.duration_s)
    merged.episodes.sort(key=attrgetter("index"))
    return merged
