"""Attributes that each call writes and no later call reads, such as a noise scheduler's time steps.

A policy that has no other state can be called on any rows. To know that nothing reads them, we hide their values
during each call. A policy that reaches for one is played again, as one with state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from types import NoneType
from typing import Any, NoReturn

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import StartOver
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.support.walking.holders import ABSENT


class _Hidden:
    """Stands in for a value. Each use is noted, since the policy may catch the error that it raises."""

    def __init__(self, uses: list[None]) -> None:
        self.uses = uses

    def _use(self, *_: object) -> NoReturn:
        object.__getattribute__(self, "uses").append(None)
        raise TypeError("This value is hidden.")


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("getattribute", "bool", "eq", "ne", "lt", "le", "gt", "ge", "hash", "repr", "neg", "abs", "invert")
_OF_CONTENTS = ("len", "iter", "getitem", "setitem", "float", "int", "index", "call")
# Python looks these up on the class, past `__getattribute__`.
for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS, *_OF_CONTENTS):
    setattr(_Hidden, f"__{_name}__", _Hidden._use)


@dataclass(frozen=True)
class Scratch:
    """The places of a policy's scratch data."""

    places: tuple[Place, ...]
    on_read: Callable[[], None]
    """Records that this policy's state is not scratch after all."""

    def call(self, act: Callable[[Step], Any], step: Step) -> Any:
        """Act while the values of earlier calls are hidden. Raises `StartOver` if the policy needs one."""
        earlier = {place: value for place in self.places if (value := place.read()) is not place.saved}
        hidden = _Hidden(uses := list[None]())
        for place in earlier:
            place.write(hidden)
        try:
            output = act(step)
        except Exception:  # If it has another cause, it comes again.
            self.give_up()
        finally:
            for place in self.places:
                if place.read() is hidden:
                    place.write(earlier.get(place, place.saved))
        if uses or any(_can_be_read_unnoticed(place.read()) for place in self.places):
            self.give_up()
        return output

    def give_up(self) -> NoReturn:
        self.on_read()
        raise StartOver("The policy reads what its earlier calls have written.")


def _can_be_read_unnoticed(value: object) -> bool:
    """Whether code may test for this value with `is` or `hasattr`, of which a hidden value is not told."""
    return value is ABSENT or isinstance(value, (NoneType, bool, Enum, type))
