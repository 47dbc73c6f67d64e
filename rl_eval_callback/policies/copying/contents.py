"""The walk over a private copy, which tells its own parts from those that are still the user's."""

from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import gymnasium as gym

from rl_eval_callback.policies.copying.sealed import SealedCopier
from rl_eval_callback.support.foreign import is_library, is_users
from rl_eval_callback.support.walking.code import assigned_in, globals_in, names_in
from rl_eval_callback.support.walking.holders import Holder, View
from rl_eval_callback.support.walking.parts import wrapped_by
from rl_eval_callback.support.walking.structure import Structure


class Contents(Structure):
    """The `Structure` of a copy. It enters classes and the user's real globals only where those are live."""

    def __init__(self, roots: Mapping[str, object], copier: SealedCopier) -> None:
        self._copier, self._scope = copier, copier.scope
        super().__init__(roots)

    def to_journal(self, start: int = 0) -> Iterator[Holder]:
        """The holders to record: the copy's own, and what the code can write of the live ones."""
        for holder in self.holders[start:]:
            if not self.is_live(holder):
                yield holder
            elif (written := self._scope.written_part(holder)) is not None:
                yield written

    def is_live(self, holder: Holder) -> bool:
        if not isinstance(holder.contents, View):
            return self._scope.is_live(holder.owner if holder.is_attributes else holder.contents)
        source = holder.contents.source
        if isinstance(source, dict):
            return not self._copier.is_own_namespace(source)
        return isinstance(source, type) or self._scope.is_live(source)

    def _names_in(self, code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
        return globals_in(code), names_in(code)

    def _generator_of(self, space: gym.Space[Any]) -> object:
        """The space's generator, if the code may sample. It is created here if need be, so that it can be seeded."""
        return space.np_random if self._copier.reach.names & {"sample", "np_random"} else None

    def _visit_function(self, function: FunctionType, owner: object, count: int) -> list[object]:
        namespace, code = function.__globals__, function.__code__
        if not is_users(module := namespace.get("__name__")):  # Of a package's function, only the closure is ours.
            if function.__closure__ and not is_library(module) and self._copier.known(function) is function:
                self._visit_view(View.of_closure(function), "", owner, count)
            return list(wrapped_by(function).values())
        if not self._copier.is_own_namespace(namespace) and not self._scope.is_live(function):
            return []  # A method that is shadowed, or that reaches nothing.
        if unassigned := sorted((assigned_in(code) & globals_in(code)) - namespace.keys()):
            self.holders.append(Holder(View.of_globals(namespace, unassigned), "", owner, "{key}"))
        return super()._visit_function(function, owner, count)

    def _visit_class(self, cls: type, path: str, owner: object, count: int) -> None:
        if self._scope.live is not None:
            super()._visit_class(cls, path, owner, count)

    def _follow(self, name: str | None, value: object, path: str, owner: object, count: int) -> None:
        """Follow an attribute, unless it leads to one of the user's objects that no code names."""
        is_unnamed = name is not None and name not in self._copier.reach.names and not self._scope.is_live(value)
        if not (is_unnamed and self._is_users(owner, name)):
            super()._follow(name, value, path, owner, count)

    def _is_users(self, owner: object, name: str | None) -> bool:
        """Whether the attribute is that of an env, of a live object or of a class."""
        if owner is None or self._scope.is_live(owner):
            return True
        return (
            self._scope.live is not None
            and hasattr(type(owner), str(name))
            and name not in getattr(owner, "__dict__", ())
        )
