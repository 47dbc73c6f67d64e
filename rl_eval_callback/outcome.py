"""What a player sends back, across processes and ranks."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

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


@dataclass
class Outcome:
    episodes: list[Episode] = field(default_factory=list)
    recognised: Recognised | None = None
    notes: set[str] = field(default_factory=set)
    videos: dict[int, bytes] = field(default_factory=dict)
    duration_s: float = 0.0


class RemoteTraceback(Exception):
    """The traceback from the worker or rank where the error happened."""


@dataclass(frozen=True)
class Failure:
    """An error as text, since the user's exceptions may not survive pickling."""

    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        message = str(error) if isinstance(error, EvalError) else f"The evaluation raised {quote(error)}"
        return cls(message, "".join(traceback.format_exception(error)))

    def error(self) -> EvalError:
        error = EvalError(self.message)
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
        merged.videos |= part.videos
        merged.duration_s = max(merged.duration_s, part.duration_s)
    merged.episodes.sort(key=attrgetter("index"))
    return merged
