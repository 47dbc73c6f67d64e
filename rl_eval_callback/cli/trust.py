"""What a checkpoint may make us import or call."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_library, is_users

_VERSIONED_ID = re.compile(r"[\w.]+:[\w/.\-]+-v\d+")
_IMPORTING_KEYS = ("_target_", "class_path", "_class_path", "entry_point")


def is_trusted(path: object, trusted: Collection[str]) -> bool:
    """`package.make` and `package:make` are one path."""
    return isinstance(path, str) and path.strip().replace(":", ".") in {each.replace(":", ".") for each in trusted}


def refuse_import_paths(stored: object, trusted: Collection[str]) -> None:
    """For values that reach the user's constructor or factory, which may hand them to Gymnasium or Hydra."""
    for path in _import_paths(stored):
        if not is_trusted(path, trusted):
            raise EvalError(f"It names the import path {path!r}. If you trust that, pass `--trust {path}`.")


def _import_paths(value: object, key: object = None) -> Iterator[str]:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str) and (key in _IMPORTING_KEYS or _names_a_module(value.strip())):
        yield value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _import_paths(name)
            yield from _import_paths(item, name)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _import_paths(item)


def _names_a_module(text: str) -> bool:
    """Gymnasium imports whatever stands before a colon, before it looks at the rest."""
    module, colon, _ = text.partition(":")
    package = module.partition(".")[0]
    if not colon or not package:
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    exists = package in sys.modules or any(finder.find_spec(package, None) for finder in finders)
    return exists or bool(_VERSIONED_ID.fullmatch(text))


def check_attribute_path(setting: str, path: str, module: nn.Module) -> None:
    """It may lead through submodules and the user's own objects, to one of those or to a method of the user's."""
    found: Any = module
    for name in path.split("."):
        owner = next((base for base in type(found).__mro__ if name in vars(base)), None)
        attributes = getattr(found, "__dict__", {})
        if name.startswith("__") or not (isinstance(found, nn.Module) or _is_users(type(found), module)):
            break
        if name in attributes.get("_modules", {}) or name in attributes:
            found = getattr(found, name)
        elif owner and isinstance(vars(owner)[name], FunctionType) and (name == "forward" or _is_users(owner, module)):
            found = _METHOD
        else:
            break
    else:
        if found is _METHOD or isinstance(found, nn.Module) or _is_users(type(found), module):
            return
    raise EvalError(
        f"Its {setting} {path!r} is not a submodule of {type(module).__name__} or a method of your own class. If you "
        f"trust it, pass `--{setting} {path}`."
    )


_METHOD = object()


def _is_users(cls: type, module: nn.Module) -> bool:
    """From the named module's package, or from a file that is not part of an installed library."""
    if is_library(cls.__module__):
        return False
    same_package = cls.__module__.partition(".")[0] == type(module).__module__.partition(".")[0]
    return same_package or is_users(cls.__module__)
