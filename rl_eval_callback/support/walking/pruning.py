"""Decide what a copy takes along and what it leaves out, in this process and for a worker alike."""

import math
from collections import deque
from pathlib import PurePath
from typing import Any

import gymnasium as gym
from torch import nn

from rl_eval_callback.support.entries import MetBefore, Parts, walk
from rl_eval_callback.support.foreign import can_be_looked_at, has_library_class, is_a, is_library
from rl_eval_callback.support.trees import ARRAYS, is_lazy
from rl_eval_callback.support.walking.kinds import ATOMS, has_library_behaviour, is_outside
from rl_eval_callback.support.walking.parts import attributes_of, contents_of
from rl_eval_callback.support.walking.reach import Reach

LARGEST_LIGHT_ARRAY, LONGEST_LIGHT_CONTAINER = 2**14, 256
_MOST_LIGHT_ITEMS = 1024
"""The most items in all containers of a light value together. It bounds the time that `is_light` takes."""
_PLAIN = (*ATOMS, PurePath, gym.Space, range, slice, MetBefore)


def is_taken_along(name: str, value: object, reach: Reach) -> bool:
    """Whether a copy needs this attribute of an object that `can_be_pruned`."""
    return name in reach.names or value in reach or is_light(value)


def can_be_pruned(holder: object) -> bool:
    """Whether attributes may be left out. They may not if a library, whose code we do not read, uses them."""
    if isinstance(holder, nn.Module) and has_library_behaviour(holder):
        return False
    return not is_library(type(holder).__module__)


def is_light(value: Any, depth: int = 3) -> bool:
    """Whether it is small plain data, which is cheaper to copy than to reason about."""
    return all(
        count <= _MOST_LIGHT_ITEMS and (not node.is_leaf or _is_light_leaf(node.value))
        for count, node in enumerate(walk(value, _parts_if_light, depth))
    )


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None


def _is_light_leaf(value: Any) -> bool:
    if can_be_looked_at(value) and isinstance(value, ARRAYS):
        return not is_lazy(value) and math.prod(value.shape) <= LARGEST_LIGHT_ARRAY
    return issubclass(type(value), _PLAIN)


def _parts_if_light(value: Any) -> Parts | None:
    if isinstance(value, (*_PLAIN, *ARRAYS)):
        return None
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        return contents_of(value) if len(value) <= LONGEST_LIGHT_CONTAINER else None
    plain_object = hasattr(value, "__dict__") and not callable(value) and not is_outside(value)
    own = not has_library_class(value) or is_a(value, "RunningMeanStd", "SimpleNamespace", "Namespace")
    return {"": attributes_of(value)} if plain_object and own else None
