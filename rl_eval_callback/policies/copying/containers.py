"""Containers in a private copy. A long one, such as a replay buffer, copies each item only as that is asked for."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import torch
from torch import nn

from rl_eval_callback.support.walking.holders import CopiesOnAccess, at_once, entries_of, items_of
from rl_eval_callback.support.walking.pruning import LONGEST_LIGHT_CONTAINER

Copy = Callable[[Any], Any]

MUTABLE = (OrderedDict, defaultdict, dict, list, deque, set)
_MAY_BE_LONG = (OrderedDict, defaultdict, Counter, dict, list, deque, tuple)
_GIVE_ONE = ("__getitem__", "get", "pop", "popleft", "setdefault")


def empty_like(container: Any, copy: Copy, cls: Any = None) -> Any:
    """An empty container of the same class. Its constructor is not run, since a subclass's may take anything."""
    base: Any = _base_of(container)
    new = base.__new__(cls or type(container))
    if base is deque:
        deque.__init__(new, (), container.maxlen)
    elif base is defaultdict:
        new.default_factory = copy(container.default_factory)
    return new


def fill(new: Any, container: Any, copy: Copy) -> None:
    base: Any = _base_of(container)
    if isinstance(container, dict):
        for key, item in entries_of(container).items():
            base.__setitem__(new, _key(key, copy), copy(item))
    elif base is set:
        set.update(new, (_key(item, copy) for item in items_of(container)))
    else:
        base.extend(new, map(copy, items_of(container)))


def copy_tuple(container: tuple[Any, ...], copy: Copy) -> Any:
    items = list(map(copy, container))
    if all(one is other for one, other in zip(items, container, strict=True)):
        return container
    # `torch.return_types` and their like cannot be made as a plain tuple is.
    return type(container)(items) if hasattr(container, "n_fields") else tuple.__new__(type(container), items)


def is_long(container: Any) -> bool:
    """Whether to copy the items on access. Never for layers or weights, which torch may read directly."""
    if _plain_type(container) not in _MAY_BE_LONG or len(container) <= LONGEST_LIGHT_CONTAINER:
        return False
    plain = _plain_type(container)
    views = (plain.keys, plain.values) if isinstance(container, dict) else (plain.__iter__,)
    first = at_once(lambda: (each for view in views for each in islice(view(container), 1)))
    return not any(isinstance(each, nn.Module | nn.Parameter) for each in first)


def copying_on_access(container: Any, copy: Copy) -> Any:
    cls = _on_access(_plain_type(container))
    held: Any = entries_of(container) if isinstance(container, dict) else items_of(container)
    if isinstance(container, tuple):
        new = cls(held)
    else:
        new, base = empty_like(container, copy, cls), _base_of(container)
        (base.update if isinstance(container, dict) else base.extend)(new, held)
    new.originals = _Originals(held.values() if isinstance(container, dict) else held, copy)
    return new


class _Originals:
    """The items of a long container that are still the user's."""

    def __init__(self, items: Any, copy: Copy) -> None:
        self._items, self._copy = items, copy

    @cached_property
    def _identities(self) -> set[int]:
        return set(map(id, self._items))

    def own(self, item: Any) -> Any:
        is_the_users = type(item) not in (int, float, str) and id(item) in self._identities
        return self._copy(item) if is_the_users else item


@lru_cache
def _on_access(plain: Any) -> Any:
    def gives_one(method: Callable[..., Any]) -> Callable[..., Any]:
        def give(self: Any, *arguments: Any) -> Any:
            found = method(self, *arguments)
            is_slice = bool(arguments) and isinstance(arguments[0], slice)
            return plain(map(self.originals.own, found)) if is_slice else self.originals.own(found)

        return give

    def gives_many(method: Callable[[Any], Any]) -> Callable[[Any], Iterator[Any]]:
        return lambda self: map(self.originals.own, method(self))

    members: dict[str, Any] = {name: gives_one(getattr(plain, name)) for name in _GIVE_ONE if hasattr(plain, name)}
    if issubclass(plain, dict):
        members["__iter__"] = lambda self: plain.__iter__(self)  # Without one, `dict(self)` would bypass the others.
        members["values"] = lambda self: [self[key] for key in self]
        members["items"] = lambda self: [(key, self[key]) for key in self]
    else:
        members |= {
            name: gives_many(getattr(plain, name)) for name in ("__iter__", "__reversed__") if hasattr(plain, name)
        }
    members["copy"] = members["__copy__"] = lambda self: _plain_copy(self)
    members["__reduce_ex__"] = lambda self, protocol: (_itself, (_plain_copy(self),))
    return type(plain.__name__, (plain, CopiesOnAccess), {"plain": plain, **members})


def _plain_copy(container: Any) -> Any:
    if isinstance(container, tuple):
        return tuple(container)
    new = empty_like(container, _itself, container.plain)
    fill(new, container, container.originals.own)
    return new


def _itself(value: Any) -> Any:
    return value


def _plain_type(container: object) -> Any:
    return container.plain if isinstance(container, CopiesOnAccess) else type(container)


def _base_of(container: object) -> Any:
    return next(base for base in MUTABLE if isinstance(container, base))


def _key(key: object, copy: Copy) -> object:
    """The key to use in a copy. One that is hashed by its contents is kept, since its copy may not be filled yet."""
    return copy(key) if type(key).__hash__ in (object.__hash__, torch.Tensor.__hash__) else key
