"""Errors and refusals: the one public exception, the named checks, and the phrases that messages share."""

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple


class EvalError(RuntimeError):
    """An evaluation was refused or failed. The message names the cause and the fix."""


def quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "8 rows"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def did_you_mean(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, with a leading space, that names the nearest choice. It is empty if none is near."""
    matches = get_close_matches(name, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Turn an exception from the user's code into an `EvalError` that keeps the original traceback."""
    try:
        yield
    except (EvalError, StartOver):
        raise
    except Exception as error:
        raise EvalError(f"{what} raised {quote(error)}") from error


class _InTask(str):
    """A message that already names its task."""


@contextmanager
def named_task(*tasks: str | None) -> Iterator[None]:
    """Put the task's name in front of an `EvalError` that is raised inside, unless it names one already."""
    try:
        yield
    except EvalError as error:
        if None in tasks or isinstance(error.args[0], _InTask):
            raise
        raise type(error)(_InTask(f"In the task {' or '.join(map(repr, tasks))}: {error}")) from error.__cause__


CHECKS = (
    *("finite", "memory", "row_mixing", "two_ways_to_act"),
    *("cap", "env_generator", "env_statistics", "reward", "row_tasks", "shared_world"),
    *("acts_as_training", "clipping", "loop_actions", "separate_env", "training_task", "unused_normalizer"),
    "same_as_scored",
)
"""The names that `skip_checks` takes. `docs/checks.md` describes each."""


class Finding(NamedTuple):
    """A problem that a check has found. The message gives its cause and its fix."""

    check: str
    message: str
    always_refuses: bool = False


@dataclass
class Checks:
    """Receives the findings of one evaluation's checks.

    A finding raises while `refuses` is set, which is early in a fit. Later it only leaves a note, so that a check never
    ends a long run.
    """

    skipped: Collection[str] = ()
    refuses: bool = True
    notes: dict[str, str] = field(default_factory=dict)
    """What the user should be told, by a key under which it is told only once."""
    heartbeat: Callable[[], object] = tuple
    """Called at each step that a check plays, so that its worker does not seem stuck."""

    def wants(self, name: str) -> bool:
        return name not in self.skipped

    def fail(self, name: str, message: str, *, always_refuses: bool = False) -> None:
        if self.wants(name):
            message = f'{message} If this check is wrong about your code, pass `skip_checks=["{name}"]`.'
            if self.refuses or always_refuses:
                raise EvalError(message)
            self.notes[name] = message

    def report(self, finding: Finding | None) -> None:
        if finding is not None:
            self.fail(finding.check, finding.message, always_refuses=finding.always_refuses)

    def note(self, message: str) -> None:
        self.notes[message] = message


class StartOver(Exception):
    """Asks for the episodes to be played again, in a way that whoever raises it has already recorded.

    Its message says what was learned. `rollout.retrying` is the one place that catches it.
    """


class RemoteTraceback(Exception):
    """The traceback from the worker or rank where the error happened."""


@dataclass(frozen=True)
class Failure:
    """An error as text, for sending to another process. The user's exceptions may not survive pickling."""

    message: str
    trace: str
    kind: type[EvalError]

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, EvalError) and type(error).__module__.startswith("rl_eval_callback."):
            return cls(str(error), trace, type(error))
        return cls(f"The evaluation raised {quote(error)}", trace, EvalError)

    def error(self) -> EvalError:
        error = self.kind(self.message)
        error.__cause__ = RemoteTraceback(f"\n{self.trace}")
        return error
