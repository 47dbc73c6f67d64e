"""Read a checkpoint file without running anything that it names.

Torch's weights-only loader does the reading. Each class or function that it would refuse gets a stand-in, which only
records what the file would have done with it.
"""

import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, ClassVar

import torch
from torch import serialization

from rl_eval_callback.errors import EvalError, quote

_GET_ANOTHER = "Copy it again from its source, or use another checkpoint."


class Pickled:
    """An object that was not built: the `name` of its class or function, its `arguments` and its `state`."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Any:
        if cls.name.endswith((".AttributeDict", ".defaultdict")):  # The loader puts items only into a stock mapping.
            mapping = OrderedDict[Any, Any]()
            vars(mapping)["pickled_as"] = cls.name
            return mapping
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read(path: str | os.PathLike[str], advice: str) -> dict[str, Any]:
    """Read a checkpoint as data. `advice` says how else to load a file that even stand-ins do not open."""
    with open(path, "rb") as file, _nothing_allowed():
        refuse_damaged(file)
        try:
            is_archive = zipfile.is_zipfile(file)
            file.seek(0)
            names = serialization.get_unsafe_globals_in_checkpoint(file) if is_archive else []
            serialization.add_safe_globals([(type("Pickled", (Pickled,), {"name": name}), name) for name in names])
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(file):
                raise EvalError(f"It holds Python objects that cannot be read as data. {advice}") from error
            raise EvalError(f"It is damaged, or not a checkpoint. ({quote(error).splitlines()[0][:100]})") from error
    if not isinstance(checkpoint, dict):
        raise EvalError("It is not a Lightning checkpoint.")
    return checkpoint


def refuse_damaged(file: IO[bytes]) -> None:
    """Raise `EvalError` if a part of the archive fails its checksum. Torch writes those, but never reads them."""
    if not zipfile.is_zipfile(file):
        return
    try:
        with zipfile.ZipFile(file) as archive:
            # Torch can be told to write no checksums. They are then all zero.
            damaged = archive.testzip() if any(each.CRC for each in archive.infolist()) else None
    except Exception as error:
        raise EvalError(f"It is damaged. ({quote(error)[:100]}) {_GET_ANOTHER}") from error
    if damaged is not None:
        raise EvalError(f"It is damaged: the checksum of its part {damaged!r} is wrong. {_GET_ANOTHER}")


@contextmanager
def _nothing_allowed() -> Iterator[None]:
    """Empty torch's list of safe classes for a while.

    Projects often allow OmegaConf's classes, and a real config runs its resolvers when it is read.
    """
    allowed = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(allowed)
