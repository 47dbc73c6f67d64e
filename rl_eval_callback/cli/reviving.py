"""From the stand-ins in a checkpoint to ordinary values. Every value is built here, from a short list of types."""

from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict

from rl_eval_callback.checkpoints.checkpoint_files import Pickled
from rl_eval_callback.cli import configs
from rl_eval_callback.errors import EvalError

TRUST_ALL = "If the file is your own, pass `--trust-all`."

_ATOMS = (type(None), bool, int, float, complex, bytes, bytearray, torch.Size, torch.dtype, torch.device, torch.layout)
_NAMESPACES = {"argparse.Namespace": Namespace, "types.SimpleNamespace": SimpleNamespace}
_NUMBER_TYPES = {f"numpy.{each.__name__}": each for each in np.sctypeDict.values() if np.dtype(each).kind in "biufc"}


def revived(value: Any) -> Any:
    """Build the value anew, without stand-ins. Raises `EvalError` for an object that is not data."""
    if type(value) in _ATOMS:
        return value
    if type(value) is str:
        return configs.harmless(value)
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        vars(value).clear()  # Attributes can hold anything.
        return value
    if type(value) in (list, tuple, set):
        return type(value)(map(revived, value))
    if type(value) in (dict, OrderedDict, Counter):
        return _mapping(value)
    if isinstance(value, Pickled):
        return _object(value)
    name = value.name if isinstance(value, type) and issubclass(value, Pickled) else repr(value)[:60]
    if name not in _NUMBER_TYPES:
        raise _not_data(name)
    return _NUMBER_TYPES[name]


def _mapping(value: dict[Any, Any]) -> dict[Any, Any]:
    items = {revived(key): revived(item) for key, item in dict.items(value)}
    attributes = getattr(value, "__dict__", {})
    if "pickled_as" in attributes:
        return AttributeDict(items) if attributes["pickled_as"].endswith("AttributeDict") else items
    mapping = type(value)(items)
    if "_metadata" in attributes:  # A state dict's, with the version of each layer.
        vars(mapping)["_metadata"] = revived(attributes["_metadata"])
    return mapping


def _object(value: Pickled) -> Any:
    package, last = value.name.partition(".")[0], value.name.rpartition(".")[2]
    if configs.is_config(value):
        return configs.rebuilt(value, revived)
    if value.name in _NAMESPACES:
        attributes = revived(value.state or {})
        if not any(name.startswith("__") for name in attributes):  # Those would decide how it is copied.
            return _NAMESPACES[value.name](**attributes)
    if package == "pathlib" and last.endswith("Path"):
        return Path(*revived(value.arguments))
    if package == "numpy" and last in ("dtype", "scalar", "_reconstruct"):
        return _numpy(last, value)
    if value.name == "builtins.frozenset":
        return frozenset(*revived(value.arguments))
    if value.name == "builtins.bytes" and not value.arguments:
        return b""
    raise _not_data(value.name)


def _numpy(kind: str, value: Pickled) -> Any:
    if kind == "dtype":
        dtype = np.dtype(value.state[1] + value.arguments[0])
        if dtype.kind not in "biufcSU":
            raise _not_data(f"a NumPy array of {dtype}")
        return dtype
    if kind == "scalar":
        dtype, content = revived(value.arguments)
        return revived(np.frombuffer(content, dtype).item()) if dtype.kind in "SU" else np.frombuffer(content, dtype)[0]
    _, shape, dtype, is_fortran, content = revived(value.state)
    if not isinstance(dtype, np.dtype):
        raise _not_data(value.name)
    array = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
    return np.array(revived(array.tolist()) if dtype.kind == "U" else array)


def _not_data(name: str) -> EvalError:
    return EvalError(f"It holds a Python object ({name}), which is not loaded as data. {TRUST_ALL}")
