"""The files that an env names, in its attributes or in its code. A simulator may have read them without Python."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from rl_eval_callback.envs.starts.inputs import stamp
from rl_eval_callback.support import entries
from rl_eval_callback.support.entries import Entries, Parts, Watch
from rl_eval_callback.support.foreign import is_users, is_users_function
from rl_eval_callback.support.walking.code import names_in, texts_in

_MOST_NODES = 2000


class NamedFiles:
    """Follows those of some values that are paths of files."""

    def __init__(self, values: Iterable[object]) -> None:
        self._paths: set[str] = set()
        self.add(values)
        self._watch = Watch(self._stamps())

    def add(self, values: Iterable[object]) -> None:
        texts = {str(each) for each in values if issubclass(type(each), str | os.PathLike)}
        paths = [text for text in texts if stamp(text) is not None]
        self._paths.update(paths, (f"{path}-wal" for path in paths))  # SQLite may keep its changes beside the file.

    def have_changed(self) -> bool:
        return bool(self._watch.foreign(self._watch.changed(self._stamps())))

    def accept(self) -> None:
        self._watch.restart(self._stamps())

    def note_own_changes(self) -> None:
        """Count the changes so far as the env's own. Call it after the env has run, since it may write a log."""
        self._watch.note_own(self._stamps())

    def _stamps(self) -> Entries:
        return {(path,): stamp(path) for path in self._paths}


def named_by(*roots: object) -> Iterator[object]:
    """The constants and globals of the user's own code that these factories, classes and arguments lead to."""
    return (node.value for node in islice(entries.walk(list(roots), _parts), _MOST_NODES))


def _parts(value: Any) -> Parts | None:
    if isinstance(value, type):
        return {"bases": value.__bases__, **vars(value)} if is_users(value.__module__) else None
    if isinstance(value, list | tuple) and len(value) <= 16:
        return dict(enumerate(value))
    parts = entries.plain_parts(value)
    if not isinstance(value, FunctionType) or not is_users_function(value):
        return parts
    names = names_in(value.__code__)
    named = {name: value.__globals__[name] for name in names if name in value.__globals__}
    modules = [each for each in named.values() if isinstance(each, ModuleType) and is_users(each.__name__)]
    of_modules = [vars(each)[name] for each in modules for name in names if name in vars(each)]
    return dict(enumerate([*(parts or {}).values(), *texts_in(value.__code__), *named.values(), *of_modules]))
