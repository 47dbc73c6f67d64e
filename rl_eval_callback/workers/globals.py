"""What a worker would lose: it imports modules afresh, with the values and the code that their files give."""

import inspect
import pickle
import sys
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.foreign import is_users, is_users_function, uncompiled
from rl_eval_callback.workers.bytecode import with_inner
from rl_eval_callback.workers.contents import Comparer, Contents
from rl_eval_callback.workers.environment import set_variables
from rl_eval_callback.workers.torch_settings import apply_torch_settings, torch_settings

Home = tuple[str, ...]
"""A module's name, and an attribute path in it."""

DEFAULTS = "__defaults__"
"""Ends the home of a function's default arguments."""


class Setting(NamedTuple):
    """A value that is unpickled only where the worker's own differs, since that may import things."""

    contents: Contents
    """None if they cannot or need not be compared."""
    pickled: bytes | None
    """None if it cannot be pickled."""
    code: int | None = None
    """For a function of the user's, which is pickled only by its name."""


@dataclass
class Globals:
    """The process-wide state that a policy or an env reads, on its way to a worker."""

    values: dict[Home, object] = field(default_factory=dict)
    """Each is a `Setting`, or a value that takes the place of the worker's own."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """Of the environment."""
    late_imports: set[str] = field(default_factory=set)
    """The modules that code may import only as it plays, when it would be too late to set anything."""
    comparer: Comparer = field(default_factory=Comparer)
    is_for_good: bool = False
    """Otherwise the process may be a rank that trains, whose own objects must not be written into."""
    torch_settings: tuple[Any, ...] = field(default_factory=torch_settings)

    def apply(self, stack: ExitStack, imports: bool) -> bool:
        """Until the stack closes. True if that changed any module.

        The modules that are not imported yet are left for a later call, unless `imports` brings them in.
        """
        apply_torch_settings(self.torch_settings, stack)
        set_variables(self.variables, stack)
        self.variables = {}
        changed = False
        if imports:
            for module in sorted(self.late_imports - sys.modules.keys()):
                with suppress(ImportError):
                    import_module(module)
        for home in list(self.values):
            if home[0] in sys.modules:
                changed |= self._set(home, self.values[home], stack)
                del self.values[home]
        return changed

    def _set(self, home: Home, value: object, stack: ExitStack) -> bool:
        module, *path, name = home
        try:
            owner: Any = reduce(getattr, path, sys.modules[module])
            owner = inspect.unwrap(getattr(owner, "__func__", owner)) if name == DEFAULTS else owner
            own = owner.__defaults__ if name == DEFAULTS else vars(owner).get(name, _ABSENT)
        except AttributeError:  # The class exists only in the parent.
            return False
        if isinstance(value, Setting):
            if self._matches(own, value):
                return False
            value = self._unpickled(home, own, value)
        with suppress(TypeError):  # A class may be immutable.
            setattr(owner, name, value)
            stack.callback(partial(delattr, owner, name) if own is _ABSENT else partial(setattr, owner, name, own))
        return True

    def _matches(self, own: object, setting: Setting) -> bool:
        has_its_code = setting.code is None or setting.code == code_digest(own)
        return has_its_code and setting.contents in (None, self.comparer.contents(own))

    def _unpickled(self, home: Home, own: object, setting: Setting) -> object:
        try:
            value = None if setting.pickled is None else pickle.loads(setting.pickled)
        except Exception as error:
            raise _cannot_follow(home, f" ({quote(error)})") from error
        if setting.pickled is None or (setting.code is not None and setting.code != code_digest(value)):
            raise _cannot_follow(home)
        return self.comparer.updated(own, value) if self.is_for_good else value


_ABSENT = object()


def function_in(value: object) -> FunctionType | None:
    """Also that of a static method or a property."""
    function = value.fget if isinstance(value, property) else uncompiled(getattr(value, "__func__", value))
    return function if isinstance(function, FunctionType) else None


def is_compiled_as_written(module: str) -> bool:
    """Whether a worker would get the same bytecode from the same file. pytest, for one, rewrites what it imports."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return is_users(module) and type(loader) is SourceFileLoader and not sys.flags.optimize


def code_digest(value: object) -> int | None:
    if (function := function_in(value)) is None:
        return None
    layers = dict.fromkeys((function, inspect.unwrap(function)))
    own = (each for each in layers if isinstance(each, FunctionType) and is_users_function(each))
    return hash(tuple(_digest(each.__code__) for each in own))


@lru_cache(maxsize=4096)
def _digest(code: CodeType) -> int:
    """Comments and line numbers do not count."""
    parts = [(each.co_code, each.co_names, Comparer().contents(each.co_consts)) for each in with_inner(code)]
    return zlib.crc32(repr(parts).encode())


def _cannot_follow(home: Home, detail: str = "") -> EvalError:
    return EvalError(
        f"`{'.'.join(home)}` is not the same in a worker, which imports it afresh, and it cannot be sent there. If its "
        "file was edited, restart the program. If it is set at run time, set it inside the env factory or as its "
        f"module is imported. Or evaluate in-process.{detail}"
    )
