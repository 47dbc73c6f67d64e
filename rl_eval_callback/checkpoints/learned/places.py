"""The places that a policy or a normalizer keeps data in, found by walking it, and the path that names each.

A path starts with `module`, `policy` or `normalizer`, or with the name of a closure's variable or a global, and goes on
as Python would write it. Where two objects have one path, the second gets a `'`. A stored path is only ever looked up
among these places, so a stranger's checkpoint can reach nothing else.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from rl_eval_callback.checkpoints.data.measuring import PLAIN, is_container
from rl_eval_callback.checkpoints.learned.owners import internals_of, is_training_module, settings_in
from rl_eval_callback.checkpoints.learned.updates import needed_by_updates
from rl_eval_callback.policies.journal.records import WHOLE
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_users, package_of
from rl_eval_callback.support.walking.code import assigned_in, may_change_in_place, names_in
from rl_eval_callback.support.walking.holders import ABSENT, Holder, View, entries_of
from rl_eval_callback.support.walking.kinds import MODULE_INTERNALS, is_code, is_plain_layer, is_torchs
from rl_eval_callback.support.walking.parts import contents_of, ends_of
from rl_eval_callback.support.walking.reach import Reach
from rl_eval_callback.support.walking.structure import MANY

_LAST_STEP = re.compile(r"(.+?)(?:\.(\w+)|\[([^\[\]]+)\])")


class Place(NamedTuple):
    """An attribute, a variable or an entry. An array or a container that has no such name is a place as a whole."""

    path: str
    table: Any
    """A dict, a list or a `View`; or, with the key `WHOLE`, the value itself."""
    key: Any
    owner: object
    """The object whose attribute it is, or that holds its container."""
    is_read: bool = True
    """Whether the code that is called names it."""
    is_writable: bool = True
    is_hparam: bool = False
    is_of_statistics: bool = False
    """Whether an update of the arrays or floats beside it needs it."""

    def read(self) -> Any:
        if self.key is WHOLE:
            return self.table
        if isinstance(self.table, list):
            return self.table[self.key] if self.key < len(self.table) else ABSENT
        return self.table.get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        """Set the value, or delete it with `ABSENT`. A place that is a whole value cannot be written, only filled."""
        if value is ABSENT:
            del self.table[self.key]
        elif isinstance(self.table, list) and self.read() is ABSENT:
            self.table.append(value)
        else:
            self.table[self.key] = value

    def inside(self) -> Iterator["Place"]:
        """The entries of its container."""
        value = self.read()
        if not isinstance(value, dict | list | tuple) or len(value) > MANY:
            return
        for key, item in contents_of(value).items():
            table, at = (item, WHOLE) if isinstance(value, tuple) else (value, key)
            yield self._replace(path=f"{self.path}[{key!r}]", table=table, key=at)


class _ReachFromModule(Reach):
    """Names what the module holds by its path from there, so that it does not matter how the policy is selected."""

    def __init__(self, roots: Mapping[str, object], module: nn.Module | None) -> None:
        parts = [] if module is None else list(module.named_modules(prefix="module"))
        held = ((f"module.{name}", each) for name, each in (vars(module) if parts else {}).items())
        self._paths = {id(each): path for path, each in reversed([*parts, *held])}
        super().__init__(roots)

    def _visit(self, value: Any, path: str, owner: object, count: int) -> None:
        is_named = path.startswith("module.")
        super()._visit(value, path if is_named else self._paths.get(id(value), path), owner, count)


class Places:
    """The places of one policy or normalizer, as they are now."""

    def __init__(self, roots: Mapping[str, object], module: nn.Module | None, from_module: bool = False) -> None:
        """Walk from the `roots`, which are what is called.

        A path starts with a root's name or, with `from_module`, at the module if that holds the object.
        """
        self._reach = _ReachFromModule(roots, module if from_module else None)
        self.names = self._reach.names
        self._package = package_of(type(module))
        self.hparams = settings_in(getattr(module, "_hparams", None))
        """The identities of the tables and configs that the module's hparams consist of."""
        self.outermost: dict[str, Place] = {}
        self._objects: dict[str, object] = {}
        self._attributes: dict[int, dict[str, Place]] = {}
        holders = list(_with_distinct_paths(self._reach.holders))
        if from_module:  # Most of a policy is torch's own layers, and looking at each would slow every save.
            holders = self._without_plain_weights(holders, module)
        for holder in filter(_is_table_of_names, holders):
            self._add_names(holder)
        for attributes in self._attributes.values():
            self._mark_statistics(attributes, module)
        self._add_nameless([each for each in holders if not _is_table_of_names(each)])

    def __contains__(self, value: object) -> bool:
        return value in self._reach

    def find(self, path: str) -> Place | None:
        """The place with this path. It may be empty so far, or be reached by another way to the same object."""
        place = self.outermost.get(path)
        if (place is not None and not _is_default(place)) or not (match := _LAST_STEP.fullmatch(path)):
            return place
        start, attribute, key = match.groups()
        parent = self.outermost.get(start) or self.find(start)
        if attribute is not None:
            return self._attribute(self._objects.get(start, parent and parent.read()), attribute, path) or place
        if parent is None:
            return None
        return next((each for each in parent.inside() if each.path.endswith(f"[{key}]")), _new_entry(parent, key, path))

    def is_made_by_a_call(self, path: str) -> bool:
        """Whether it lies in an object that the code assigns as it runs, such as the latest distribution."""
        assigned = set().union(*(assigned_in(function.__code__) for function in self._reach.functions))
        return not assigned.isdisjoint(re.findall(r"\.(\w+)(?=[.\[])", path))

    @cached_property
    def _read_names(self) -> set[str]:
        """The attribute names that the code reads.

        A text such as "obs" counts only if the code looks names up by text.
        """
        names = self._reach.names
        if not names.isdisjoint(("getattr", "attrgetter", "get_buffer", "vars", "__dict__")):
            return names
        return names & set().union(*(names_in(function.__code__) for function in self._reach.functions))

    def _without_plain_weights(self, holders: list[Holder], module: nn.Module | None) -> list[Holder]:
        """Drop the weights of torch's own layers, which the state dict holds. What the user's code adds is kept."""
        layers = {id(each) for each in (module.modules() if module is not None else ()) if _is_plain(each)}

        def is_needed(holder: Holder) -> bool:
            layer: Any = holder.owner
            if id(layer) not in layers:
                return True
            if holder.contents is vars(layer):
                return not MODULE_INTERNALS.issuperset(self._read_names.intersection(holder.contents))
            return holder.contents is layer._buffers or not (
                holder.is_attributes or isinstance(holder.contents, trees.ARRAYS)
            )

        return list(filter(is_needed, holders))

    def _add_names(self, holder: Holder) -> None:
        table, owner, is_writable = holder.contents, holder.owner, self._is_writable(holder)
        is_of_object = holder.is_attributes and not isinstance(getattr(table, "source", None), type)
        hidden = internals_of(owner) if is_of_object else ()
        if is_of_object:
            self._objects[holder.path] = owner
        for key, value in entries_of(table).items():
            if key in hidden or not isinstance(key, str):
                continue
            if is_of_object:
                is_read = key in self._read_names or self._is_layers_own(owner, table, value)
            else:
                is_read = is_writable or (key in self._read_names and not self._is_librarys_own(table, key, value))
            is_named = is_read or key in self._reach.names
            # The rest of an object may go with what is read of it. The rest of a LightningModule is training's own.
            is_own = is_named or not (isinstance(value, str) or is_torchs(owner) or is_training_module(owner))
            path = holder.name(key)
            while path in self.outermost and self.outermost[path].read() is not value:
                path += "'"
            place = Place(
                path,
                table,
                key,
                owner if is_of_object else None,
                is_read,
                is_writable and is_own,
                is_of_object and id(owner) in self.hparams,
            )
            self.outermost.setdefault(path, place)
            if is_of_object:
                self._attributes.setdefault(id(owner), {})[key] = place

    def _mark_statistics(self, attributes: dict[str, Place], module: nn.Module | None) -> None:
        values = {name: place.read() for name, place in attributes.items()}
        read = {name for name, place in attributes.items() if place.is_read}
        owner = next(iter(attributes.values())).owner
        for name in needed_by_updates(values, read, (type(owner), type(module))):
            if not (place := attributes[name]).is_hparam and not isinstance(values[name], str):
                attributes[name] = self.outermost[place.path] = place._replace(is_writable=True, is_of_statistics=True)

    def _is_layers_own(self, owner: object, table: object, value: object) -> bool:
        """Whether it is a weight or a buffer that a library's code reads, by a name that we have not seen."""
        return isinstance(owner, nn.Module) and table is not vars(owner) and value in self._reach

    def _is_librarys_own(self, view: View, name: str, value: object) -> bool:
        """Whether it is a library's variable that the code itself writes, as a cache is, and so no setting."""
        if self._is_users(view.source.get("__name__", "") if isinstance(view.source, dict) else view.source.__module__):
            return False
        codes = (each.__code__ for each in self._reach.functions if name in names_in(each.__code__))
        return any(name in assigned_in(code) or (is_container(value) and may_change_in_place(code)) for code in codes)

    def _is_users(self, module: str) -> bool:
        return is_users(module) or module.partition(".")[0] == self._package

    def _is_writable(self, holder: Holder) -> bool:
        source = holder.contents.source if isinstance(holder.contents, View) else None
        if isinstance(source, dict):
            return self._is_users(source.get("__name__", ""))
        is_of_code = isinstance(source, type) or (holder.is_attributes and isinstance(holder.owner, FunctionType))
        return not is_of_code and not (holder.is_attributes and id(holder.owner) in self.hparams)

    def _add_nameless(self, holders: list[Holder]) -> None:
        """Add the arrays and containers that are in no attribute or variable, such as a partial's arguments."""
        named = set(self.hparams)
        for place in self.outermost.values():
            self._note_contents(place.read(), named)
        for holder in holders:
            if id(holder.contents) in self.hparams and isinstance(holder.contents, dict) and "_hparams" in holder.path:
                for entry in Place(holder.path, holder.contents, WHOLE, None, True, False, True).inside():
                    self.outermost[entry.path] = entry._replace(is_read=entry.key in self._reach.names)
            elif id(holder.contents) not in named:
                self._note_contents(holder.contents, named)
                path = holder.path
                while path in self.outermost:
                    path += "'"
                self.outermost[path] = Place(path, holder.contents, WHOLE, None)

    def _note_contents(self, value: Any, named: set[int]) -> None:
        if type(value) in PLAIN or (id(value) in named and not isinstance(value, tuple)):
            return
        named.add(id(value))
        if is_container(value) and not trees.is_tensordict(value) and (value in self._reach or type(value) is tuple):
            for item in (contents_of(value) if len(value) <= MANY else ends_of(value)).values():
                self._note_contents(item, named)

    def _attribute(self, owner: object, name: str, path: str) -> Place | None:
        if name in (attributes := self._attributes.get(id(owner), {})):
            return attributes[name]
        if not any(owner is each for each in self._objects.values()):
            return None
        is_taken = name.startswith("__") or name in internals_of(owner) or _is_method(getattr(type(owner), name, None))
        if is_taken or not hasattr(owner, "__dict__") or id(owner) in self.hparams:
            return None
        is_named = name in self._reach.names or (not is_training_module(owner) and _assigns(owner, name))
        return Place(path, vars(owner), name, owner) if is_named else None


def _is_table_of_names(holder: Holder) -> bool:
    return holder.is_attributes or isinstance(holder.contents, View)


def _is_default(place: Place) -> bool:
    """Whether it is a class's plain value, which an instance may override with an attribute of its own."""
    value, is_of_class = place.read(), isinstance(getattr(place.table, "source", None), type)
    return is_of_class and (type(value) in PLAIN or isinstance(value, trees.ARRAYS) or is_container(value))


def _is_plain(layer: object) -> bool:
    cls: type = type(layer)
    return is_plain_layer(cls)


def _with_distinct_paths(holders: list[Holder]) -> Iterator[Holder]:
    owners: dict[str, int] = {}
    for holder in holders:
        path, identity = holder.path, id(holder.owner if holder.is_attributes else holder.contents)
        while path and owners.setdefault(path, identity) != identity:
            path += "'"
        yield holder._replace(path=path)


def _new_entry(parent: Place, key_text: str, path: str) -> Place | None:
    with suppress(ValueError, SyntaxError):
        table, key = parent.read(), ast.literal_eval(key_text)
        if isinstance(table, dict) or (isinstance(table, list) and isinstance(key, int) and key >= 0):
            return parent._replace(path=path, table=table, key=key)
    return None


def _is_method(member: object) -> bool:
    return is_code(member) and not isinstance(member, cached_property)


def _assigns(owner: object, name: str) -> bool:
    methods = (each for base in type(owner).__mro__ for each in vars(base).values() if isinstance(each, FunctionType))
    return not is_torchs(owner) and any(name in assigned_in(method.__code__) for method in methods)
