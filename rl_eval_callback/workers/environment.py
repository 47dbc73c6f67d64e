"""The environment variables that some code reads and that this program has changed.

The others stay as each process has them, since they may be secrets, or belong to another node.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from types import FunctionType

from rl_eval_callback.support.walking.code import mentioned_in, texts_in

_OF_EACH_PROCESS = re.compile(r"RANK|LOCALID|PROCID|NODEID|VISIBLE_DEVICES|_NUM_THREADS")
_AT_IMPORT = dict(os.environ)
_changed: set[str] = set()
"""One that is changed back must reach the workers too."""


def changed_variables(functions: Iterable[FunctionType]) -> dict[str, str | None]:
    codes = (function.__code__ for function in functions)
    readers = [code for code in codes if not mentioned_in(code).isdisjoint(("environ", "getenv"))]
    names = {text for code in readers for text in texts_in(code) if text.isidentifier()}
    _changed.update(name for name in names if os.environ.get(name) != _AT_IMPORT.get(name))
    return {name: os.environ.get(name) for name in sorted(names & _changed) if not _OF_EACH_PROCESS.search(name)}


def set_variables(variables: Mapping[str, str | None], stack: ExitStack) -> None:
    """Until the stack closes."""
    for name, text in variables.items():
        stack.callback(_set, name, os.environ.get(name))
        _set(name, text)


def _set(name: str, text: str | None) -> None:
    if text is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = text
