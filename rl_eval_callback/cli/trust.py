"""What a checkpoint may make us import or call."""

import re
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType
from typing import Any

from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_installed
from rl_eval_callback.isolation.reach import is_library

_MODULE_ID = re.compile(r"\s*[A-Za-z_][\w.]*:[A-Za-z_][\w/.\-]*\s*")
_IMPORTING_KEYS = ("_target_", "class_path", "entry_point")


def refuse_import_paths(stored: Any, trusted: Collection[str]) -> None:
    """For values that reach the user's constructor or factory, which may hand them to Gymnasium or Hydra."""
    for path in _import_paths(stored):
        if path not in trusted:
            raise EvalError(f"It names the import path {path!r}. If you trust that, pass `--trust {path}`.")


def _import_paths(value: Any, key: Any = None) -> Iterator[str]:
    if isinstance(value, str) and (key in _IMPORTING_KEYS or _MODULE_ID.fullmatch(value)):
        yield value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _import_paths(item, name)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _import_paths(item)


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
    return same_package or not is_installed(cls.__module__)
