"""Watch the calls that this thread makes, through Python's tracer, so that no object of the user's is patched."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@contextmanager
def hearing_calls(listen: Callable[[FrameType], None]) -> Iterator[None]:
    """Call `listen` with the frame of each Python function that this thread enters."""
    outer = sys.gettrace()
    sys.settrace(_Listeners((*(outer.each if isinstance(outer, _Listeners) else ()), listen)))
    try:
        yield
    finally:
        sys.settrace(outer)


@dataclass(frozen=True)
class _Listeners:
    each: tuple[Callable[[FrameType], None], ...]

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        for listen in self.each:
            listen(frame)
