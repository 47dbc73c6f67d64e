"""Which attributes does an update of some statistics need, such as the count beside a mean? The source code tells.

This decides only what a resume gets back beside the statistics, and never a score.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from rl_eval_callback.checkpoints.learned.owners import may_be_a_buffer
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_env, package_of

_FRAMEWORKS = ("builtins", "torch", "lightning", "pytorch_lightning", "lightning_fabric")


class _Statement(NamedTuple):
    """The names that one statement assigns and uses. An attribute is named without its object."""

    assigned: frozenset[str]
    used: frozenset[str]


def needed_by_updates(values: Mapping[str, Any], read: Set[str], classes: tuple[type, ...]) -> Set[str]:
    """The names among one object's `values` that an update of its statistics needs, by the methods of `classes`.

    Its statistics are the floats and arrays that the policy has `read`.
    """
    statistics = frozenset(name for name in read if _may_be_statistics(values[name]))
    if not statistics:
        return set()
    most = max(1 if isinstance(values[name], float) else size_of(values[name]) or 0 for name in statistics)
    buffers = frozenset(name for name in values.keys() - read if _is_more_than(most, values[name]))
    return _used_with(statistics, buffers, classes) & values.keys()


def _may_be_statistics(value: object) -> bool:
    return isinstance(value, (float, *trees.ARRAYS)) and not isinstance(value, nn.Parameter)


def _is_more_than(numbers: int, value: object) -> bool:
    is_larger = isinstance(value, trees.ARRAYS) and (size_of(value) or 0) > numbers
    return is_larger or may_be_a_buffer(value) or is_env(value)


@lru_cache(maxsize=256)
def _used_with(statistics: frozenset[str], buffers: frozenset[str], classes: tuple[type, ...]) -> frozenset[str]:
    """The attributes that accumulate, and go into the statistics or stand beside them, but not through a buffer."""
    statements = [each for cls in classes for each in _statements(cls) if buffers.isdisjoint(each.assigned | each.used)]
    beside = {name for each in statements if not statistics.isdisjoint(each.used) for name in each.used}
    inputs = _inputs(statistics, statements) | beside
    return frozenset(name for name in inputs if ":" not in name and name in _inputs(frozenset([name]), statements))


def _inputs(names: frozenset[str], statements: list[_Statement]) -> set[str]:
    found, latest = set[str](), set(names)
    while latest:
        latest = {name for each in statements if not latest.isdisjoint(each.assigned) for name in each.used} - found
        found |= latest
    return found


@lru_cache(maxsize=256)
def _statements(cls: type) -> tuple[_Statement, ...]:
    bases = (base for base in cls.__mro__ if package_of(base) not in _FRAMEWORKS)
    functions = (each for base in bases for each in vars(base).values() if isinstance(each, FunctionType))
    return tuple(statement for function in functions for statement in _of_function(function))


def _of_function(function: FunctionType) -> Iterator[_Statement]:
    def names(*nodes: ast.AST) -> frozenset[str]:
        parts = [part for node in nodes for part in ast.walk(node)]
        objects = {id(each.value) for each in parts if isinstance(each, ast.Attribute)}
        variables = (each.id for each in parts if isinstance(each, ast.Name) and id(each) not in objects)
        attributes = (each.attr for each in parts if isinstance(each, ast.Attribute))
        return frozenset({*attributes, *(f"{function.__qualname__}:{name}" for name in variables)})

    with suppress(OSError, SyntaxError, TypeError):  # It has no source, as in a console.
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            if isinstance(node, ast.Assign):
                yield _Statement(names(*node.targets), names(node.value))
            elif isinstance(node, ast.AugAssign):
                yield _Statement(names(node.target), names(node))
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # Such as `self.mean.add_(...)`.
                yield _Statement(names(node.value.func), names(node))
            elif isinstance(node, ast.Return):
                yield _Statement(frozenset(), names(node))
