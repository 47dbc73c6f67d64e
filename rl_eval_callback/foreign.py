"""Recognise and borrow objects from libraries that we never import."""

import sys
import sysconfig
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import lru_cache
from inspect import ismemberdescriptor
from typing import Any

_ACTING = ("act", "get_action", "select_action", "predict")
"""An agent may have `step`, `reset` and `num_envs` too."""


@lru_cache(maxsize=1024)
def lineage(cls: type) -> frozenset[str]:
    """The names of a class and of its bases."""
    return frozenset(base.__name__ for base in cls.__mro__)


def is_a(value: Any, *class_names: str) -> bool:
    """`isinstance` by name. It also covers both of Lightning's namespaces."""
    cls: type = type(value)
    return not lineage(cls).isdisjoint(class_names)


def is_env(value: Any) -> bool:
    if is_a(value, "Env", "VectorEnv", "VecEnv", "EnvBase"):
        return True
    cls = type(value)
    looks_like_one = hasattr(cls, "step") and hasattr(cls, "reset") and hasattr(value, "num_envs")
    return looks_like_one and not is_a(value, "Module") and not any(hasattr(cls, name) for name in _ACTING)


def is_installed(module_name: str) -> bool:
    """Whether the module came with a package, and so is not the user's own file."""
    return str(getattr(sys.modules.get(module_name), "__file__", "")).startswith(sysconfig.get_path("purelib"))


class _Slots(MutableMapping[str, Any]):
    def __init__(self, holder: Any) -> None:
        self._holder = holder

    def __iter__(self) -> Iterator[str]:
        members = (member for base in type(self._holder).__mro__ for member in vars(base).items())
        return (name for name, member in members if ismemberdescriptor(member) and hasattr(self._holder, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self._holder, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._holder, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._holder, name)


def attributes_of(holder: Any) -> MutableMapping[str, Any]:
    """`vars`, also for classes with `__slots__`."""
    return vars(holder) if hasattr(holder, "__dict__") else _Slots(holder) if hasattr(holder, "__slots__") else {}


@contextmanager
def patched(target: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, or shadow a method, on one instance for a while."""
    shadows_class = name not in attributes_of(target) and not hasattr(getattr(type(target), name, None), "__set__")
    before = None if shadows_class else getattr(target, name)
    # Not `setattr`: modules and wrappers redirect it.
    object.__setattr__(target, name, value)
    try:
        yield
    finally:
        if shadows_class:
            vars(target).pop(name, None)
        else:
            object.__setattr__(target, name, before)
