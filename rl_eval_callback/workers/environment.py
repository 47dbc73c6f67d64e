"""The environment variables that this program has changed, on their way to a worker.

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
"""The names that have ever differed since the import. One that is changed back must reach the workers too."""


def collect_changed_variables() -> dict[str, str | None]:
    """Note which variables differ now, and return all that ever did, since code may compute the name that it reads."""
    _changed.update(name for name, _ in _AT_IMPORT.items() ^ dict(os.environ).items())
    return {name: os.environ.get(name) for name in sorted(_changed) if not _OF_EACH_PROCESS.search(name)}


def variables_named_in(functions: Iterable[FunctionType], values: Iterable[object] = ()) -> set[str]:
    """The texts in the code that reads the environment and, if there is such code, among the values that it names."""
    codes = (function.__code__ for function in functions)
    readers = [code for code in codes if not mentioned_in(code).isdisjoint(("environ", "getenv"))]
    texts = {text for code in readers for text in texts_in(code)}
    texts |= {each for each in values if readers and type(each) is str}
    return {text for text in texts if text.isidentifier() and not _OF_EACH_PROCESS.search(text)}


def set_variables(variables: Mapping[str, str | None], stack: ExitStack) -> None:
    """Set these variables until the stack closes. None removes one."""
    for name, text in variables.items():
        stack.callback(_set, name, os.environ.get(name))
        _set(name, text)


def _set(name: str, text: str | None) -> None:
    if text is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = text
