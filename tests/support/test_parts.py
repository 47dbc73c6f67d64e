"""Every walk finds the same parts in an object, and arrays are compared in one way."""

from functools import cache, cached_property, partial, partialmethod, singledispatchmethod
from types import MethodType

import numpy as np
import pytest
import torch

from rl_eval_callback.support import entries, trees
from rl_eval_callback.support.walking.pruning import is_light
from rl_eval_callback.support.walking.structure import Structure


class Slotted:
    __slots__ = ("__dict__", "table")

    def __init__(self, table):
        self.table = table


def function_over(table):
    return lambda *_: table


WRAPPERS = staticmethod, classmethod, property, cached_property, cache, partial, partialmethod, singledispatchmethod
HOLDERS = {
    "slot": Slotted,
    "method's object": lambda table: MethodType(len, Slotted(table)),
    "argument": lambda table: partial(len, table),
    "keyword": lambda table: partial(len, func=table),
    "setter": lambda table: property(None, function_over(table)),
    **{wrapper.__name__: lambda table, wrapper=wrapper: wrapper(function_over(table)) for wrapper in WRAPPERS},
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_policys_walk_and_an_envs_both_find_what_is_held(kind):
    holder = HOLDERS[kind](table := np.zeros(3))
    assert table in Structure({"": holder})
    assert any(node.value is table for node in entries.walk(holder, entries.plain_parts))


def test_what_a_slot_holds_counts_towards_an_objects_weight():
    assert is_light(Slotted(np.zeros(3)))
    assert not is_light(Slotted(np.zeros(10**6)))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("size", [3, 10**5])
def test_arrays_are_the_same_with_nan_but_not_with_another_last_value_or_shape(convert, size):
    one = convert(np.full(size, np.nan))
    other = trees.copy_leaf(one)
    assert trees.same_leaf(one, other)
    assert not trees.same_leaf(one, other.reshape(1, -1))
    other[-1] = 0
    assert not trees.same_leaf(one, other)
