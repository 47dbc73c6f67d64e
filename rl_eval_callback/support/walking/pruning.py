"""Decide what a copy takes along and what it leaves out, in this process and for a worker alike."""

import math
from collections import deque
from pathlib import PurePath
from typing import Any

import gymnasium as gym
from torch import nn

from rl_eval_callback.support.foreign import can_be_looked_at, has_library_class, is_a, is_library
from rl_eval_callback.support.trees import ARRAYS, is_lazy
from rl_eval_callback.support.walking.holders import items_of
from rl_eval_callback.support.walking.kinds import ATOMS, has_library_behaviour, is_outside
from rl_eval_callback.support.walking.reach import Reach

LARGEST_LIGHT_ARRAY, LONGEST_LIGHT_CONTAINER = 2**14, 256
_MOST_LIGHT_ITEMS = 1024
"""The most items in all containers of a light value together. It bounds the time that `is_light` takes."""
_PLAIN = (*ATOMS, PurePath, gym.Space, range, slice)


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
    waiting, count = [(value, depth)], 0
    while waiting:
        parts = _parts_if_light(*(latest := waiting.pop()))
        if parts is None or (count := count + len(parts)) > _MOST_LIGHT_ITEMS:
            return False
        waiting += ((part, latest[1] - 1) for part in parts if type(part) not in ATOMS)
    return True


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None


def _parts_if_light(value: Any, depth: int) -> list[object] | None:
    if not can_be_looked_at(value):
        return None
    if isinstance(value, _PLAIN):
        return []
    if isinstance(value, ARRAYS):
        return [] if not is_lazy(value) and math.prod(value.shape) <= LARGEST_LIGHT_ARRAY else None
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        is_short = depth > 0 and len(value) <= LONGEST_LIGHT_CONTAINER
        return items_of(value.values() if isinstance(value, dict) else value) if is_short else None
    plain_object = hasattr(value, "__dict__") and not callable(value) and not is_outside(value)
    own = not has_library_class(value) or is_a(value, "RunningMeanStd", "SimpleNamespace", "Namespace")
    return [vars(value)] if plain_object and own else None
