"""Read the names in a function's bytecode. They say what code may use, and so what to copy or to compare."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

DEFAULTS = "__defaults__"
"""The name under which a function's default arguments count as a variable."""

_CHANGE_IN_PLACE = frozenset(
    {
        *("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "__setitem__", "setitem"),
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "put", "put_nowait"),
        *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate", "move_to_end"),
        *("heappush", "heappop", "shuffle", "fill", "at", "copyto"),
    }
)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of every function defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


@lru_cache(maxsize=4096)
def texts_in(code: CodeType) -> frozenset[str]:
    """The texts among the code's constants, at any depth. The keywords of its calls are such constants too."""
    return frozenset(_texts_among(tuple(each.co_consts for each in with_inner(code))))


@lru_cache(maxsize=4096)
def mentioned_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code uses, and the texts that `getattr` could take for one."""
    names = {name for each in with_inner(code) for name in set(each.co_names) - _only_measured(each)}
    return frozenset(names).union(filter(str.isidentifier, texts_in(code)))


@lru_cache(maxsize=4096)
def imported_in(code: CodeType) -> frozenset[str]:
    return _operands(code, "IMPORT_NAME")


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that a function, and those defined inside it, name."""
    return frozenset(name for each in with_inner(code) for name in each.co_names)


@lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> frozenset[str]:
    """The globals that the code reads, assigns or deletes."""
    return _operands(code, "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")


@lru_cache(maxsize=4096)
def assigned_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and closure variables that the code assigns or deletes."""
    return _operands(code, *(f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("GLOBAL", "ATTR", "DEREF")))


@lru_cache(maxsize=4096)
def may_change_in_place(code: CodeType) -> bool:
    """Whether the code has any way to change a container or an array."""
    names = names_in(code)
    steps = (step.opname for step in _instructions(code))
    has_torch_writer = any(name.endswith("_") and not name.endswith("__") for name in names)
    return has_torch_writer or "out" in texts_in(code) or not _CHANGE_IN_PLACE.isdisjoint((*names, *steps))


@lru_cache(maxsize=4096)
def has_in_place_operator(code: CodeType) -> bool:
    """Whether the code has an operator such as `+=`, which changes an array under any name."""
    return any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in _instructions(code))


def _texts_among(constant: object) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [text for each in constant for text in _texts_among(each)]
    return [constant] if isinstance(constant, str) else []


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for each in with_inner(code) for step in dis.get_instructions(each))


def _operands(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(step.argval for step in _instructions(code) if step.opname in operations)


def _only_measured(code: CodeType) -> set[str]:
    """The attributes that the code uses only as in `len(self.buffer)`. A stand-in can answer that without a copy."""
    if "len" not in code.co_names:
        return set()
    # By where each expression stands in the source, which does not depend on Python's version.
    spans = [(step.argval, step.positions) for step in dis.get_instructions(code) if step.positions]
    expressions = {(at.lineno, at.col_offset, at.end_col_offset) for _, at in spans}
    openings = {(at.lineno, at.col_offset) for name, at in spans if name == "len"}

    def is_measured(at: dis.Positions) -> bool:
        if at.col_offset is None or at.end_col_offset is None:
            return False
        line, start = at.lineno, at.col_offset - len("len(")
        return (line, start) in openings and (line, start, at.end_col_offset + 1) in expressions

    named = [(name, at) for name, at in spans if isinstance(name, str)]
    attributes = set(code.co_names) - _operands(code, "LOAD_GLOBAL")
    return attributes & {name for name, _ in named} - {name for name, at in named if not is_measured(at)}
