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
from rl_eval_callback.support.foreign import is_users, is_users_function, uncompiled
from rl_eval_callback.support.walking.code import DEFAULTS, with_inner
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.contents import Comparer, Contents
from rl_eval_callback.workers.environment import set_variables
from rl_eval_callback.workers.torch_settings import apply_torch_settings, torch_settings

Home = tuple[str, ...]
"""A module's name, and an attribute path in it."""


class Setting(NamedTuple):
    """What a worker's own value is compared with."""

    contents: Contents
    """None if they cannot or need not be compared."""
    code: int | None = None
    """For a function of the user's, which is pickled only by its name."""


@dataclass
class Globals:
    """The process-wide state that a policy or an env reads, on its way to a worker."""

    values: dict[Home, object] = field(default_factory=dict)
    """These take the place of the worker's own."""
    settings: dict[str, dict[Home, Setting]] = field(default_factory=dict)
    pickled: dict[str, bytes] = field(default_factory=dict)
    """Both by module. Its values are unpickled only if one differs in the worker, since that may import things."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """Of the environment."""
    late_imports: set[str] = field(default_factory=set)
    """The modules that code may import only as it plays, when it would be too late to set anything."""
    comparer: Comparer = field(default_factory=Comparer)
    torch_settings: tuple[Any, ...] = field(default_factory=torch_settings)

    def add_settings(self, values: dict[Home, object]) -> None:
        to_pickle: dict[str, dict[Home, object]] = {}
        for home, value in values.items():
            setting = self.settings.setdefault(home[0], {})[home] = _setting(home, value, self.comparer)
            table = to_pickle.setdefault(home[0], {})
            if setting.contents is not None:
                table[home] = value
        self.pickled |= {module: _dumps_what_it_can(table) for module, table in to_pickle.items()}

    def apply(self, stack: ExitStack, imports: bool) -> bool:
        """Until the stack closes. True if that changed any module.

        The modules that are not imported yet are left for a later call, unless `imports` brings them in.
        """
        apply_torch_settings(self.torch_settings, stack)
        set_variables(self.variables, stack)
        self.variables = {}
        if imports:
            for module in sorted(self.late_imports - sys.modules.keys()):
                with suppress(ImportError):
                    import_module(module)
        replacements = {home: self.values.pop(home) for home in list(self.values) if home[0] in sys.modules}
        for module in self.settings.keys() & sys.modules.keys():
            replacements |= self._replacements(self.settings[module], self.pickled[module])
            del self.settings[module]
        for home, value in replacements.items():
            _replace(home, value, stack)
        return bool(replacements)

    def _replacements(self, settings: dict[Home, Setting], pickled: bytes) -> dict[Home, object]:
        stale = [home for home, setting in settings.items() if not self._matches(_value_at(home), setting)]
        if not stale:
            return {}
        try:
            values: dict[Home, object] = pickle.loads(pickled)
        except Exception as error:
            raise _cannot_follow(stale[0], f" ({quote(error)})") from error
        for home in stale:
            if home not in values or settings[home].code not in (None, code_digest(values[home])):
                raise _cannot_follow(home)
        # All of its data together, since one variable may be another's part.
        values = {home: value for home, value in values.items() if home in stale or function_in(value) is None}
        for home, value in values.items():
            self.comparer.keep_ignored(_value_at(home), value)
        return values

    def _matches(self, own: object, setting: Setting) -> bool:
        has_its_code = setting.code is None or setting.code == code_digest(own)
        return own is _NO_OWNER or (has_its_code and setting.contents in (None, self.comparer.contents(own)))


_NO_OWNER = object()
"""Stands for an attribute of a class that exists only in the parent."""
_ABSENT = object()


def _owner_of(home: Home) -> Any:
    owner: Any = reduce(getattr, home[1:-1], sys.modules[home[0]])
    return inspect.unwrap(getattr(owner, "__func__", owner)) if home[-1] == DEFAULTS else owner


def _value_at(home: Home) -> object:
    try:
        owner = _owner_of(home)
        return owner.__defaults__ if home[-1] == DEFAULTS else vars(owner).get(home[-1], _ABSENT)
    except AttributeError:
        return _NO_OWNER


def _replace(home: Home, value: object, stack: ExitStack) -> None:
    if (own := _value_at(home)) is _NO_OWNER:
        return
    owner, name = _owner_of(home), home[-1]
    with suppress(TypeError):  # A class may be immutable.
        setattr(owner, name, value)
        stack.callback(partial(delattr, owner, name) if own is _ABSENT else partial(setattr, owner, name, own))


def _setting(home: Home, value: object, comparer: Comparer) -> Setting:
    function, code = function_in(value), None
    if function is not None and function.__module__ != "__main__" and "<" not in function.__qualname__:
        code = code_digest(function) if _is_compiled_as_written(function.__module__) else None
        if home == (function.__module__, *function.__qualname__.split(".")):  # Its name would bring nothing new.
            return Setting(None, code)
    return Setting(comparer.contents(value), code)


def _dumps_what_it_can(table: dict[Home, object]) -> bytes:
    """What is left out matters only if the worker's own differs."""
    with suppress(Exception):
        return pickling.dumps(table)
    kept = {}
    for home, value in table.items():
        with suppress(Exception):
            pickling.dumps(value)
            kept[home] = value
    return pickling.dumps(kept)


def function_in(value: object) -> FunctionType | None:
    """Also that of a static method or a property."""
    function = value.fget if isinstance(value, property) else uncompiled(getattr(value, "__func__", value))
    return function if isinstance(function, FunctionType) else None


def _is_compiled_as_written(module: str) -> bool:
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
