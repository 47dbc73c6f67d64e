"""What a function's code writes. This only says which of an env's globals are no settings."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Literal

from rl_eval_callback.support.walking.code import with_inner

_MUTATORS = frozenset({"append", "add", "extend", "update", "setdefault", "pop", "clear", "insert", "remove"})

Write = tuple[Literal["variable", "entry", "container", "counter"], str]
"""A global or a closure's variable; an attribute or key of one; a container that is changed through `self`; or a number
that is added to inside something that the instance holds."""


@lru_cache(maxsize=4096)
def written_in(code: CodeType) -> frozenset[Write]:
    """What it writes outside its own locals and its own instance."""
    return frozenset(write for each in with_inner(code) for write in _writes(each))


@lru_cache(maxsize=4096)
def attributes_stored_in(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for each in with_inner(code) for step in _steps(each) if step.opname == "STORE_ATTR")


def _writes(code: CodeType) -> Iterator[Write]:
    steps = _steps(code)

    def is_shared(end: int) -> bool:
        """Whether the object that is loaded up to there outlives the instance."""
        start = _root_of(steps, end)
        root = steps[start]
        name = root.argval[-1] if isinstance(root.argval, tuple) and root.argval else root.argval
        is_local = "LOAD_FAST" in root.opname or name in ("self", *code.co_cellvars)
        return not is_local or name == "cls" or any(each.argval == "__class__" for each in steps[start : end + 1])

    def changed_container(end: int) -> Iterator[Write]:
        if steps[end].opname == "LOAD_ATTR":
            yield "entry" if is_shared(end) else "container", steps[end].argval
        elif steps[end].opname in ("LOAD_GLOBAL", "LOAD_DEREF") and is_shared(end):
            yield "variable", steps[end].argval

    for at, step in enumerate(steps):
        # `x.a += 1` and `x[k] += 1` copy their operands first, and swap them back before they store.
        before = steps[at - 1]
        is_plain_store = before.opname != "SWAP"
        assigns = step.opname == "STORE_ATTR" and is_plain_store and is_shared(at - 1)
        adds_to = step.opname == "LOAD_ATTR" and before.opname == "COPY"
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            yield "variable", step.argval
        elif assigns or (adds_to and is_shared(at - 2)):
            yield "entry", step.argval
        elif adds_to and steps[at - 2].opname == "LOAD_ATTR":
            yield "counter", step.argval
        elif step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _MUTATORS:
            yield from changed_container(at - 1)
        elif (step.opname == "STORE_SUBSCR" and is_plain_store) or (step.opname, step.arg) == ("COPY", 2):
            if before.opname != "LOAD_CONST" or not isinstance(before.argval, str):
                yield from changed_container(at - 2)
            elif is_shared(at - 2):
                yield "entry", before.argval
            elif step.opname == "COPY" and steps[at - 2].opname == "LOAD_ATTR":
                yield "counter", before.argval


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("PRECALL", "EXTENDED_ARG")]


def _root_of(steps: list[dis.Instruction], position: int) -> int:
    """Where a chain of attributes such as `self.buffer.items` begins."""
    while steps[position].opname == "LOAD_ATTR":
        position -= 1
    return position
