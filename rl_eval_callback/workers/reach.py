"""The part of a policy's structure that its code names, found by reading its bytecode.

A policy is often a method of, or a closure over, an object that also holds replay buffers and other networks. This is
used only to keep copies of it small. What it misses is replaced by something that fails loudly; see `pruning`.
"""

import dis
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType

from torch import nn

from rl_eval_callback.foreign import is_a
from rl_eval_callback.isolation.structure import Structure, has_library_behaviour

_CALLED_IMPLICITLY = ("forward", "train", "__call__", "__getitem__", "__getattr__")
_WALKS_BUFFERS = {"buffers", "named_buffers", "_buffers", "get_buffer", "state_dict"}
_WALKS_A_MODULE = {
    *(*_WALKS_BUFFERS, "getattr", "apply", "get_submodule", "get_parameter"),
    *(f"{prefix}{name}" for prefix in ("", "named_") for name in ("children", "modules", "parameters")),
}


class Reach(Structure):
    def __init__(self, roots: Mapping[str, object], also: Iterable[str] = ()) -> None:
        """`also` names more methods that will be called."""
        self.names = {*_CALLED_IMPLICITLY, *also}
        super().__init__(roots, only=self.names)
        read, size = 0, None
        # Each method that is found mentions more names, which lead to more objects.
        while size != (size := (len(self.names), len(self.functions), len(self.objects))):
            self.names.update(*(_mentioned(function.__code__) for function in self.functions[read:]))
            read = len(self.functions)
            for module in filter(lambda each: is_a(each, "LightningModule"), self.modules):
                properties = _lightning_properties(type(module))  # type: ignore[arg-type]
                self.names.update(*(properties[name] for name in self.names & properties.keys()))
            self.widen(self._admits)

    def _admits(self, name: str, value: object, owner: object) -> bool:
        if name in self.names or not isinstance(owner, nn.Module):
            return name in self.names
        is_child = name in owner._modules
        if (is_child or name in owner._buffers) and not self.names.isdisjoint(_WALKS_A_MODULE):
            return is_child or not self.names.isdisjoint(_WALKS_BUFFERS)
        is_own = is_child or name in owner._parameters
        return (is_own and not is_a(owner, "LightningModule")) or (name in vars(owner) and has_library_behaviour(owner))


@lru_cache(maxsize=4096)
def _mentioned(code: CodeType) -> frozenset[str]:
    names = set(code.co_names) - _only_measured(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return frozenset(names)


def _only_measured(code: CodeType) -> set[str]:
    """The attributes that it names only as in `len(self.buffer)`. What stands in for them knows its length."""
    if "len" not in code.co_names:
        return set()
    steps = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    measured, used = set[str](), set[str]()
    for position, step in enumerate(steps):
        start = position
        while steps[start].opname == "LOAD_ATTR":
            start -= 1
        is_measured = start < position and steps[start - 1].argval == "len" and steps[position + 1].opname == "CALL"
        if isinstance(step.argval, str):
            (measured if is_measured else used).add(step.argval)
    return measured - used


@lru_cache(maxsize=256)
def _lightning_properties(cls: type) -> dict[str, frozenset[str]]:
    """They lead to state, as `hparams` and `global_step` do."""
    members = (member for base in cls.__mro__ if "lightning" in base.__module__ for member in vars(base).items())
    return {name: _mentioned(each.fget.__code__) for name, each in members if isinstance(each, property) and each.fget}
