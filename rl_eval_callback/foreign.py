"""Recognise and borrow objects from libraries that we never import."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any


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
    return hasattr(cls, "step") and hasattr(cls, "reset") and hasattr(value, "num_envs")


@contextmanager
def patched(target: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, or shadow a method, on one instance for a while."""
    shadows_class = name not in vars(target) and not hasattr(getattr(type(target), name, None), "__set__")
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
