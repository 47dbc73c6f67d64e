"""The globals and class attributes that a policy or an env reads, found by what its code names."""

import dis
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType

import gymnasium as gym

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.foreign import is_library
from rl_eval_callback.isolation.holders import View
from rl_eval_callback.isolation.structure import names_in
from rl_eval_callback.workers.globals import Globals
from rl_eval_callback.workers.pruning import is_light
from rl_eval_callback.workers.reach import Reach

_MUTATORS = frozenset({"append", "add", "extend", "update", "setdefault", "pop", "clear", "insert", "remove"})


def globals_in(reach: Reach, travels: Callable[[str, str, object], bool]) -> Globals:
    """`travels` is given a value's module, its name and the value. What the script defines travels with its code."""
    found = Globals()
    for view, name, value in _entries(reach):
        owner = view.source
        if isinstance(owner, dict):
            home: tuple[str, ...] = (owner.get("__name__", "__main__"),)
        elif isinstance(owner, type) and reach.follows(name) and is_light(value) and not hasattr(owner, "__members__"):
            home = (owner.__module__, *owner.__qualname__.split("."))
        else:
            continue
        if home[0] != "__main__" and "<locals>" not in home and travels(home[0], name, value):
            found.values[*home, name] = value
    return found


class EnvConfiguration:
    """The plain values that the envs' code reads and never writes. A simulator's "already started" is not one."""

    def __init__(self, sources: Iterable[EnvSource]) -> None:
        roots = [(*_builders(source), source.settings.reset_options) for source in sources]
        self._reach = Reach({"": roots}, also=("__init__", "reset", "step"))
        self._written = {name for function in self._reach.functions for name in _written_by(function.__code__)}

    def current(self) -> Globals:
        return globals_in(self._reach, lambda module, name, value: self._is_setting(name, value))

    def fingerprint(self) -> list[bytes]:
        found = []
        for _, name, value in _entries(self._reach):
            with suppress(Exception):
                found += [pickle.dumps(value)] * self._is_setting(name, value) if is_light(value) else []
        return found

    def _is_setting(self, name: str, value: object) -> bool:
        return name not in self._written and is_light(value)


def _entries(reach: Reach) -> Iterator[tuple[View, str, object]]:
    for view in (holder.contents for holder in reach.holders if isinstance(holder.contents, View)):
        yield from ((view, name, value) for name, value in view.copy().items())


def _builders(source: EnvSource) -> Iterator[object]:
    """A factory may make a registered id, or import inside itself."""
    yield source.factory
    reach = Reach({"": (source.factory, source.settings.env_kwargs)})
    texts = {text for each in reach.functions for text in _texts_in(each.__code__)}
    held = (holder.contents for holder in reach.holders)
    texts |= {
        each for table in held if isinstance(table, dict | View) for each in table.copy().values() if type(each) is str
    }
    texts |= {each for each in getattr(source.factory, "args", ()) if type(each) is str}
    specs = [source.spec, *(gym.registry.get(text.rpartition(":")[2]) for text in texts)]
    for entry_point in (spec.entry_point for spec in specs if spec is not None):
        module, _, name = entry_point.partition(":") if isinstance(entry_point, str) else ("", "", "")
        # Only an imported module can hold run-time settings, so do not import it.
        yield getattr(sys.modules.get(module), name, None) if module else entry_point
    for names in (names_in(function.__code__) for function in reach.functions):
        for imported in (sys.modules[name] for name in names if name in sys.modules and not is_library(name)):
            yield from (value for name, value in vars(imported).items() if name in names)


def _texts_in(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        yield from _texts_in(constant) if isinstance(constant, CodeType) else [constant] * isinstance(constant, str)


@lru_cache(maxsize=4096)
def _written_by(code: CodeType) -> frozenset[str]:
    """The names that it assigns, or whose entries or attributes it does."""
    written, instructions = set(), list(dis.get_instructions(code))
    for position, each in enumerate(instructions):
        following = instructions[position + 1 : position + 3]
        is_assigned = each.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        )
        is_changed = (
            each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
            and len(following) == 2
            and (
                following[0].opname == "STORE_ATTR"
                or (following[0].opname in ("LOAD_METHOD", "LOAD_ATTR") and following[0].argval in _MUTATORS)
                or following[1].opname in ("STORE_SUBSCR", "COPY")
            )
        )
        is_own_attribute = each.opname == "STORE_ATTR" and instructions[position - 1].argval == "self"
        if (is_assigned and not is_own_attribute) or is_changed:
            written.add(each.argval)
    return frozenset(written).union(*(_written_by(each) for each in code.co_consts if isinstance(each, CodeType)))
