"""What an object's parts are. Every walk asks here, and decides only which of them it goes on to.

Workers that only step envs need this, so it does not import torch.
"""

from collections import deque
from functools import cache, cached_property, partial, partialmethod, singledispatchmethod
from itertools import islice
from types import MethodType
from typing import Any

from rl_eval_callback.support.foreign import slots_of
from rl_eval_callback.support.walking.holders import View, at_once, entries_of, items_of

WRAPPERS = (
    *(MethodType, staticmethod, classmethod, property),
    *(cached_property, partial, partialmethod, singledispatchmethod, type(cache(len))),
)
"""The types that put something around a function."""
_LINKS = ("__func__", "fget", "fset", "func", "__wrapped__")


def contents_of(container: Any) -> dict[Any, Any]:
    """A container's items, by key or by position."""
    return entries_of(container) if isinstance(container, dict) else dict(enumerate(items_of(container)))


def ends_of(container: Any) -> dict[Any, Any]:
    """A long container's first item, and a list's or a deque's last. They stand for all, as of a replay buffer."""
    first = dict(at_once(lambda: islice(container.items() if isinstance(container, dict) else enumerate(container), 1)))
    last = at_once(lambda: islice(reversed(container), 1)) if isinstance(container, list | deque) else []
    return first | {len(container) - 1: item for item in last}


def tables_of(value: object) -> list[View | dict[str, Any]]:
    """Where an object keeps its attributes: its slots and its `__dict__`."""
    cls: type = type(value)
    tables: list[View | dict[str, Any]] = [View.of_slots(value, list(slots))] if (slots := slots_of(cls)) else []
    return [*tables, own] if isinstance(own := getattr(value, "__dict__", None), dict) else tables


def attributes_of(value: object) -> dict[str, Any]:
    return {name: part for table in tables_of(value) for name, part in table.copy().items()}


def wrapped_by(wrapper: object) -> dict[str, Any]:
    """The functions inside one of the `WRAPPERS`, or inside a decorator's function."""
    return {name: inner for name in _LINKS if (inner := getattr(wrapper, name, None)) is not None}


def parts_of_wrapper(wrapper: Any) -> dict[Any, Any]:
    """The functions inside one of the `WRAPPERS`, with the object or the arguments that it gives them."""
    if isinstance(wrapper, partial | partialmethod):
        keywords = {f"{name}=": each for name, each in wrapper.keywords.items()}
        return wrapped_by(wrapper) | contents_of(wrapper.args) | keywords
    return ({"__self__": wrapper.__self__} if isinstance(wrapper, MethodType) else {}) | wrapped_by(wrapper)
