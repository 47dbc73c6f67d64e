"""The files and the environment variables that building an env has read.

Seeing whether they have changed takes microseconds. So an env that is slow to build follows them too.
"""

import builtins
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit


def environment() -> dict[Any, Any]:
    """The environment variables, undecoded and only for comparing. Decoding takes a hundred times as long."""
    return dict(getattr(os.environ, "_data", os.environ))


class Inputs:
    """The files that a build has read, as they were when first read, and its variables, as it left them."""

    def __init__(self) -> None:
        self._files: dict[str, object] = {}
        self._written: set[str] = set()
        self._variables: dict[str, str | None] = {}
        self.databases: set[str] = set()
        """The SQLite files that it has opened. They are for `NamedFiles`, since it may only log to them."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Record the files and variables that this thread reads through Python."""
        thread, variables = threading.get_ident(), type(os.environ)
        get_variable, names = variables.__getitem__, set(self._variables)

        def on_open(open_file: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **keywords: Any) -> Any:
            if threading.get_ident() == thread:
                self._note_file(file, mode)
            return open_file(file, mode, *rest, **keywords)

        def on_connect(connect: Callable[..., Any], database: Any, *rest: Any, **keywords: Any) -> Any:
            connection = connect(database, *rest, **keywords)
            if threading.get_ident() == thread:
                path = os.fsdecode(database)
                self.databases.add(unquote(urlsplit(path).path) if path.startswith("file:") else path)
            return connection

        def on_get(table: Any, name: Any) -> Any:
            # Only a text can name a variable. `subprocess` also tries bytes, and expects the TypeError.
            if threading.get_ident() == thread and table is os.environ and isinstance(name, str):
                names.add(name)
            return get_variable(table, name)

        with ExitStack() as stack:
            # A partial, since a function would become a method of any class that keeps `open` as an attribute.
            listeners = [(owner, "open", partial(on_open, owner.open)) for owner in (builtins, io)]
            for sqlite in filter(None, map(sys.modules.get, ("sqlite3", "sqlite3.dbapi2"))):
                listeners.append((sqlite, "connect", partial(on_connect, sqlite.connect)))
            for owner, name, listener in [*listeners, (variables, "__getitem__", on_get)]:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, listener)
            try:
                yield
            finally:
                thread = -1  # A module that was imported meanwhile may keep our listener.
                # What the build itself has set is no change.
                self._variables = {name: os.environ.get(name) for name in sorted(names)}

    def changed(self) -> str | None:
        """The name of a file or a variable that has changed, or None."""
        variables = (name for name, value in self._variables.items() if os.environ.get(name) != value)
        files = (path for path, old in self._files.items() if path not in self._written and stamp(path) != old)
        return next(variables, None) or next(files, None)

    def _note_file(self, file: Any, mode: str) -> None:
        with suppress(TypeError, OSError):  # It is a descriptor, or the working folder is gone.
            path = os.path.abspath(os.fsdecode(file))
            if set(mode) & set("wax+"):
                self._written.add(path)
            elif path not in self._files:
                self._files[path] = stamp(path)


def stamp(path: str) -> tuple[int, int] | None:
    """A file's time and size. None for an empty file, a device or an entry of /proc."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size:
            return status.st_mtime_ns, status.st_size
    return None
