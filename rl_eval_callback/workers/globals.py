"""Send globals that were set at run time to a worker, which imports each module afresh and would lose them."""

import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import FunctionType
from typing import Any, NamedTuple

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.support.entries import Entries, Path, code_checksum, differing, is_under
from rl_eval_callback.support.foreign import is_config, is_users, is_users_function, uncompiled
from rl_eval_callback.support.walking.code import DEFAULTS
from rl_eval_callback.support.walking.parts import WRAPPERS, wrapped_by
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.environment import set_variables
from rl_eval_callback.workers.reading import Reader
from rl_eval_callback.workers.torch_settings import apply_torch_settings, torch_settings

Home = tuple[str, ...]
"""A module's name, and an attribute path in it."""


class Setting(NamedTuple):
    """What a worker's own value is compared with."""

    entries: Entries
    """The digests of the value's parts, by path. Empty if they cannot or need not be compared."""
    code: int | None = None
    """The checksum of a function of the user's, which is pickled only by its name."""
    is_plain_config: bool = False


@dataclass
class Globals:
    """The process-wide state that a policy or an env reads, on its way to a worker."""

    values: dict[Home, object] = field(default_factory=dict)
    """These take the place of the worker's own."""
    settings: dict[str, dict[Home, Setting]] = field(default_factory=dict)
    pickled: dict[str, bytes] = field(default_factory=dict)
    """The values of the `settings`, by module. They are unpickled only if one differs, since that may import things."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """The environment variables."""
    late_imports: set[str] = field(default_factory=set)
    """The modules that code may import only as it plays, when it would be too late to set anything."""
    reader: Reader = field(default_factory=Reader)
    torch_settings: tuple[Any, ...] = field(default_factory=torch_settings)

    def add_settings(self, values: dict[Home, object]) -> None:
        to_pickle: dict[str, dict[Home, object]] = {}
        for home, value in values.items():
            setting = self.settings.setdefault(home[0], {})[home] = _setting(home, value, self.reader)
            table = to_pickle.setdefault(home[0], {})
            if setting.entries:
                table[home] = value
        self.pickled |= {module: _dumps_what_it_can(table) for module, table in to_pickle.items()}

    def apply(self, stack: ExitStack, imports: bool) -> None:
        """Apply everything until the stack closes. Modules that are not imported are left out, unless `imports`."""
        self.apply_to_process(stack)
        if imports:
            import_what_works(self.late_imports)
        self.apply_to_modules(stack, set)

    def apply_to_process(self, stack: ExitStack) -> None:
        apply_torch_settings(self.torch_settings, stack)
        set_variables(self.variables, stack)

    def can_be_applied(self) -> bool:
        """Whether a module that it still has settings for has been imported."""
        return any(module in sys.modules for module in self.settings)

    def apply_to_modules(self, stack: ExitStack, own_entries: Callable[[], Collection[Path]]) -> bool:
        """Apply the values of the modules that are imported, and return whether that changed any.

        The other modules are left for a later call. `own_entries` gives the entries that this process keeps as it has
        them. It is called only if something differs.
        """
        replacements = {home: self.values.pop(home) for home in list(self.values) if home[0] in sys.modules}
        for module in self.settings.keys() & sys.modules.keys():
            replacements |= self._replacements(self.settings[module], self.pickled[module], own_entries)
            del self.settings[module]
        for home, value in replacements.items():
            _replace(home, value, stack)
        return bool(replacements)

    def _replacements(
        self, settings: dict[Home, Setting], pickled: bytes, own_entries: Callable[[], Collection[Path]]
    ) -> dict[Home, object]:
        differences = {home: self._differences(home, setting) for home, setting in settings.items()}
        if not any(differences.values()):
            return {}
        is_data = any(paths and function_in(value_at(home)) is None for home, paths in differences.items())
        own = {path for path in (own_entries() if is_data else ()) if path[0] in settings}
        # A config that is made at its first use is a setting all the same.
        made = {(home,) for home, setting in settings.items() if setting.is_plain_config} & own
        own = {path for path in own if not is_under(path, made)}
        stale = [home for home, paths in differences.items() if not all(is_under(path, own) for path in paths)]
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
        for path in own:
            _keep(path, values)
        return values

    def _differences(self, home: Home, setting: Setting) -> set[Path]:
        here = value_at(home)
        if here is _NO_OWNER:
            return set()
        if setting.code not in (None, code_digest(here)):
            return {(home,)}
        return differing(setting.entries, self.reader.entries(here, (home,))) if setting.entries else set()


def import_what_works(modules: Iterable[str]) -> None:
    for module in sorted(set(modules) - sys.modules.keys()):
        with suppress(ImportError):
            import_module(module)


def _keep(path: Path, values: dict[Any, object]) -> None:
    """Copy this process's own entry at that path into the values that are about to replace it."""
    ours: Any = {path[0]: value_at(path[0])}  # type: ignore[arg-type]
    theirs: Any = values
    with suppress(LookupError, TypeError):  # One side lacks the table that would hold it.
        for key in path[:-1]:
            ours, theirs = _table_of(ours[key]), _table_of(theirs[key])
        if theirs is values or (isinstance(ours, dict) and path[-1] not in ours):
            del theirs[path[-1]]
        else:
            theirs[path[-1]] = ours[path[-1]]


def _table_of(value: Any) -> Any:
    return value if isinstance(value, MutableMapping | list | tuple) else vars(value)


_NO_OWNER = object()
"""Stands for an attribute of a module that is not imported, or of a class that exists only in the parent."""
_ABSENT = object()


def _owner_of(home: Home) -> Any:
    owner: Any = reduce(getattr, home[1:-1], sys.modules[home[0]])
    return inspect.unwrap(getattr(owner, "__func__", owner)) if home[-1] == DEFAULTS else owner


def value_at(home: Home) -> object:
    try:
        owner = _owner_of(home)
        return owner.__defaults__ if home[-1] == DEFAULTS else vars(owner).get(home[-1], _ABSENT)
    except (AttributeError, KeyError):
        return _NO_OWNER


def _replace(home: Home, value: object, stack: ExitStack) -> None:
    if (own := value_at(home)) is _NO_OWNER:
        return
    owner, name = _owner_of(home), home[-1]
    with suppress(TypeError):  # A class may be immutable.
        setattr(owner, name, value)
        stack.callback(partial(delattr, owner, name) if own is _ABSENT else partial(setattr, owner, name, own))


def _setting(home: Home, value: object, reader: Reader) -> Setting:
    function, code = function_in(value), None
    if function is not None and function.__module__ != "__main__" and "<" not in function.__qualname__:
        code = code_digest(function) if _is_compiled_as_written(function.__module__) else None
        if home == (function.__module__, *function.__qualname__.split(".")):  # Its name would bring nothing new.
            return Setting({}, code)
    entries, is_plain_config = reader.entries(value, (home,)), is_config(value) and Reader().is_plain(value)
    return Setting({}, code) if entries[home,] is None else Setting(entries, code, is_plain_config)


def _dumps_what_it_can(table: dict[Home, object]) -> bytes:
    """Pickle the values that can be pickled. One that is left out matters only if the worker's own differs."""
    with suppress(Exception):
        return pickling.dumps(table)
    kept = {}
    for home, value in table.items():
        with suppress(Exception):
            pickling.dumps(value)
            kept[home] = value
    return pickling.dumps(kept)


def function_in(value: Any) -> FunctionType | None:
    """The plain function that the value is, or that it wraps; else None. A partial counts as data."""
    # By its type, since a module's or a proxy's `__getattr__` may raise anything.
    while issubclass(type(value), WRAPPERS) and not issubclass(type(value), partial):
        value = next(iter(wrapped_by(value).values()), None)
    function = uncompiled(value) if type(value) is FunctionType else None
    return function if type(function) is FunctionType else None


def _is_compiled_as_written(module: str) -> bool:
    """Whether a worker would get the same bytecode from the same file. pytest, for one, rewrites what it imports."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return is_users(module) and type(loader) is SourceFileLoader and not sys.flags.optimize


def code_digest(value: object) -> int | None:
    if (function := function_in(value)) is None:
        return None
    layers = dict.fromkeys((function, inspect.unwrap(function)))
    own = (each for each in layers if isinstance(each, FunctionType) and is_users_function(each))
    return hash(tuple(code_checksum(each.__code__) for each in own))


def _cannot_follow(home: Home, detail: str = "") -> EvalError:
    return EvalError(
        f"`{'.'.join(home)}` is not the same in a worker, which imports it afresh, and it cannot be sent there. If its "
        "file was edited, restart the program. If it is set at run time, set it inside the env factory or as its "
        f"module is imported. Or evaluate in-process.{detail}"
    )
