"""Take a refusal's code out of its message, so that a test follows it as it is printed."""

import re

import pytest

from rl_eval_callback import EvalError


def refusal(run, *arguments, **settings):
    """The message, without the way to skip the check. It must be short enough to be read."""
    with pytest.raises(EvalError) as raised:
        run(*arguments, **settings)
    message = str(raised.value).partition(" If this check is wrong")[0].partition("\n")[0]
    assert len(message) <= 450
    return message


def code_in(message, start):
    """The one piece in backticks that starts so."""
    (code,) = {each for each in re.findall("`([^`]*)`", message) if each.startswith(start)}
    return code


def run_from(message, start, **names):
    """`names` are those that the piece leaves to the reader."""
    return eval(code_in(message, start), names)


def settings_from(message, *starts, **names):
    """Pieces such as `batched=False`, as keywords."""
    return eval(f"dict({', '.join(code_in(message, start) for start in starts)})", names)
