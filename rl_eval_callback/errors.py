"""The package's one exception, and the phrases its messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class EvalError(RuntimeError):
    """An evaluation was refused or failed. The message names the cause and the fix."""


def quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def did_you_mean(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, with a leading space, that names the nearest choice; empty if none is near."""
    matches = get_close_matches(name, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Turn an exception from the user's code into an `EvalError` that keeps the original traceback."""
    try:
        yield
    except EvalError:
        raise
    except Exception as error:
        raise EvalError(f"{what} raised {quote(error)}") from error
