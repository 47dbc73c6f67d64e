"""What a private copy holds in place of the things that it cannot copy, or need not."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from rl_eval_callback.errors import EvalError, StartOver
from rl_eval_callback.support.walking.holders import StandIn
from rl_eval_callback.support.walking.pruning import length_of


class Overlooked(BaseException):
    """Raised when the copy lacks something that the policy uses. `Needs` records it for the next copy.

    It is no `Exception`, so that the user's own handlers let it through.
    """


@contextmanager
def starting_over_if_overlooked() -> Iterator[None]:
    try:
        yield
    except Overlooked:
        raise StartOver from None


@dataclass
class Needs:
    """What running the policy has shown, and reading its code did not."""

    names: set[str] = field(default_factory=set)
    """The attributes that it reaches by a computed name, or through a library."""
    copies_all_arrays: bool = False
    """Whether a large NumPy array was written to that its code seemed only to read."""
    shares_queues: bool = False
    """Whether it waits on a queue for another thread, which only serves the user's own."""


class Unnamed(StandIn):
    """Stands in for a large attribute that the policy's code does not name. Any use but `len` raises `Overlooked`."""

    __slots__ = ("_name", "_needs", "_original")
    _name: str
    _needs: Needs
    _original: object

    def __init__(self, name: str, original: object, needs: Needs) -> None:
        for slot, value in zip(self.__slots__, (name, needs, original), strict=True):
            object.__setattr__(self, slot, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __len__(self) -> int:
        return self._ask() if (length := length_of(self._original)) is None else length

    def _ask(self, *_: Any, **__: Any) -> NoReturn:
        self._needs.names.add(self._name)
        raise Overlooked

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = (*args, *(kwargs or {}).values())
        flat = (part for each in given for part in (each if type(each) in (list, tuple) else [each]))
        next(each for each in flat if type(each) is cls)._ask()

    __getattr__ = __setattr__ = __delattr__ = __call__ = __bool__ = __enter__ = __exit__ = __reduce_ex__ = _ask
    __getitem__ = __setitem__ = __delitem__ = __iter__ = __reversed__ = __next__ = __contains__ = _ask


for _operator in ("add", "sub", "mul", "matmul", "truediv", "pow", "and", "or"):
    for _side in ("", "r", "i"):
        setattr(Unnamed, f"__{_side}{_operator}__", Unnamed._ask)
for _operator in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(Unnamed, f"__{_operator}__", Unnamed._ask)


class UnnamedModule(StandIn, nn.Module):
    """Stands in for a submodule that the code does not name, such as a critic. Its parent may still set its mode."""

    def __init__(self, unnamed: Unnamed) -> None:
        nn.Module.__init__(self)
        vars(self).update(forward=unnamed, training=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.forward, name)

    def __len__(self) -> int:
        return len(self.forward)  # type: ignore[arg-type]

    def __getitem__(self, key: object) -> Any:
        return self.forward(key)


class Rewindable:
    """An iterator whose position is an attribute, so that a journal sees it move and can put it back."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        values: list[Any] = []

        def value_at(position: int) -> Any:
            if position == len(values):
                values.append(next(iterator))
            return values[position]

        self.position, self._value_at = 0, value_at

    def __iter__(self) -> "Rewindable":
        return self

    def __next__(self) -> Any:
        value = self._value_at(self.position)
        self.position += 1
        return value


class Immovable(StandIn):
    """Stands in for an iterator that cannot be copied. The policy may replace it, but not advance it."""

    def __init__(self, iterator: object) -> None:
        self._description = getattr(iterator, "__qualname__", type(iterator).__name__)

    def __iter__(self) -> "Immovable":
        return self

    def __next__(self, *_: object) -> NoReturn:
        raise EvalError(
            f"The policy advances an iterator that cannot be copied ({self._description}), so evaluating would use up "
            "training's. Advance it outside the policy, or make it `iter(list(...))`. If it belongs to one episode, "
            "make it anew in the policy's `reset()`."
        )

    send = __next__


class NobodyElse(threading.Condition):
    """A condition of a copied queue. No other thread serves it, so waiting asks for the real queue instead."""

    def __init__(self, lock: Any, needs: Needs) -> None:
        super().__init__(lock)
        self._needs = needs

    def wait(self, timeout: float | None = None) -> NoReturn:
        self._needs.shares_queues = True
        raise Overlooked


def log_nothing(*_: Any, **__: Any) -> None:
    """Replace a LightningModule's `log`, so that our calls enter none of training's metrics."""


LOGGING_METHODS: dict[str, Callable[..., None]] = {"log": log_nothing, "log_dict": log_nothing}
