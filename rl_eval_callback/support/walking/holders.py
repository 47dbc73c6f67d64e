"""The things in a policy whose contents can change, each seen as a mapping, a sequence or an array."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

ABSENT: Any = object()
"""Stands for the value of a name that has none."""
_RETRIES = 9


class StandIn:
    """Takes the place of something that a copy has left out. No walk looks at it."""


class CopiesOnAccess:
    """The base of a private copy's long containers. They hold the original's items, and hand out copies."""

    plain: Any
    """The builtin type that it derives from, whose methods give the items as they are held."""


def at_once(iterate: Callable[[], Iterable[Any]]) -> list[Any]:
    """A list of what `iterate` gives. It starts again if another thread changes the container meanwhile."""
    for _ in range(_RETRIES):
        with suppress(RuntimeError):
            return list(iterate())
    return list(iterate())


def items_of(container: Any) -> list[Any]:
    """The items of a sequence or a set. They are taken at once, since another thread may be adding to it."""
    return list(container.plain.__iter__(container) if isinstance(container, CopiesOnAccess) else container)


def entries_of(mapping: Any) -> dict[Any, Any]:
    """The entries of a dict or a `View`, taken at once as well."""
    if type(mapping) in (dict, View):
        return mapping.copy()  # type: ignore[no-any-return]
    pairs = mapping.plain.items(mapping) if isinstance(mapping, CopiesOnAccess) else mapping.items()
    # Keeping a tuple for each entry would start the garbage collector, whose finalizers let other threads in.
    flat = at_once(lambda: chain.from_iterable(pairs))
    return dict(zip(flat[::2], flat[1::2], strict=True))


class Holder(NamedTuple):
    """A container or an array, and where it was found."""

    contents: Any
    """A dict, a `View`, a mutable sequence or an array."""
    path: str
    owner: object
    """The nearest object that holds it."""
    naming: str = "{path}[{key!r}]"
    near: bool = True
    """Whether it is watched at every step. Those inside long containers and torch's own layers are not."""
    copies: int = 1
    """How many like it the containers around it may hold."""

    @property
    def is_attributes(self) -> bool:
        """Whether it is the table of its owner's attributes."""
        return self.naming == "{path}.{key}"

    def name(self, key: object) -> str:
        return self.naming.format(path=self.path, key=key)


@dataclass(frozen=True, eq=False)
class View:
    """Shows globals, slots, a closure or a class's attributes as a dict that can be read and written."""

    source: Any
    names: Sequence[str]
    read: Callable[[str], object]
    write: Callable[[str, Any], None]
    delete: Callable[[str], None]

    @classmethod
    def of_closure(cls, function: FunctionType) -> "View":
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def read(name: str) -> object:
            try:
                return cells[name].cell_contents
            except ValueError:  # Not assigned yet.
                return ABSENT

        def write(name: str, value: object) -> None:
            cells[name].cell_contents = value

        return cls(function, list(cells), read, write, lambda name: delattr(cells[name], "cell_contents"))

    @classmethod
    def of_globals(cls, table: dict[str, Any], names: Sequence[str]) -> "View":
        return cls(table, names, lambda name: table.get(name, ABSENT), table.__setitem__, table.__delitem__)

    @classmethod
    def of_class(cls, owner: type, names: Sequence[str]) -> "View":
        table = vars(owner)
        return cls(owner, names, lambda name: table.get(name, ABSENT), partial(setattr, owner), partial(delattr, owner))

    @classmethod
    def of_slots(cls, owner: object, names: Sequence[str]) -> "View":
        write, delete = partial(object.__setattr__, owner), partial(object.__delattr__, owner)
        return cls(owner, names, lambda name: getattr(owner, name, ABSENT), write, delete)

    def only(self, names: Container[str]) -> "View":
        return replace(self, names=[name for name in self.names if name in names])

    def copy(self) -> dict[str, Any]:
        return {name: value for name in self.names if (value := self.read(name)) is not ABSENT}

    def get(self, name: str, default: object = None) -> object:
        return default if (value := self.read(name)) is ABSENT else value

    def __setitem__(self, name: str, value: object) -> None:
        self.write(name, value)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __eq__(self, other: object) -> bool:
        return self.copy() == other
