"""What a checkpoint may make us import or call."""

import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import is_library, is_users, package_of

_VERSIONED_ID = re.compile(r"[\w.]+:[\w/.\-]+-v\d+")
_IMPORTING_KEYS = ("_target_", "class_path", "_class_path", "entry_point")


@dataclass(frozen=True)
class Trust:
    """The import paths that the user has allowed. Each `check_` method raises `EvalError` for any other."""

    paths: Collection[str]
    everything: bool = False

    def covers(self, path: object) -> bool:
        return self.everything or any(is_same_path(path, each) for each in self.paths)

    def may_build(self, env: str) -> bool:
        return env in gym.registry or self.covers(env)

    def check_envs(self, envs: Iterable[object]) -> None:
        """Refuse an env that is neither registered nor trusted. A mapping with a `_target_` is for `check_values`."""
        if unknown := [env for env in envs if isinstance(env, str) and not self.may_build(env)]:
            raise EvalError(f"Its env {unknown[0]!r} is not a registered id. {_advice(unknown)}")

    def check_paths(self, paths: Iterable[str]) -> None:
        if untrusted := [path for path in paths if not self.covers(path)]:
            raise EvalError(f"It names the import path {untrusted[0]!r}. {_advice(untrusted)}")

    def check_values(self, stored: object) -> None:
        """Refuse import paths in values for the user's own code, which may hand them to Gymnasium or Hydra."""
        if not self.everything:
            self.check_paths(import_paths(stored))

    def check_attribute(self, setting: str, path: str, module: nn.Module, flag: str) -> None:
        if not self.covers(path) and not stays_in_users_code(path, module):
            raise EvalError(
                f"Its {setting} {path!r} is not a submodule of {type(module).__name__} or a method of your own class. "
                f"If you trust it, pass `{flag} {path}`."
            )


def _advice(paths: Iterable[str]) -> str:
    flags = " ".join(f"--trust {shlex.quote(path)}" for path in dict.fromkeys(paths))
    return f"If you trust it, pass `{flags}`. For your own files there is `--trust-all`."


def is_same_path(one: object, other: str) -> bool:
    """Whether two import paths are the same, as `package.make` and `package:make` are."""
    return isinstance(one, str) and one.strip().replace(":", ".") == other.replace(":", ".")


def import_paths(value: object) -> Iterator[str]:
    """The texts in a value that some library could take for an import path."""
    for key, text in texts(value):
        if key.rpartition(".")[2] in _IMPORTING_KEYS or _names_a_module(text.strip()):
            yield text


def texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """All text in a value, that of keys too, each with the dotted keys that lead to it."""
    if package_of(type(value)) == "omegaconf":
        value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "SUO":
        value = value.tolist()
    if isinstance(value, bytes | bytearray):
        yield key, value.decode(errors="replace")
    elif isinstance(value, str | PurePath):
        yield key, str(value)
    elif isinstance(value, Mapping):
        for name, item in dict(value).items():
            yield from texts(name)
            yield from texts(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from texts(item, key)


def _names_a_module(text: str) -> bool:
    """Whether the text starts with a module and a colon. Gymnasium imports that before it looks at the rest."""
    module, colon, rest = text.partition(":")
    package = module.partition(".")[0]
    if not colon or not package:
        return False
    if _VERSIONED_ID.fullmatch(text):
        return True
    if module in sys.modules:  # So `model:latest` is only text beside your `model.py`, unless that has a `latest`.
        return not {rest.partition(".")[0], "__getattr__"}.isdisjoint(getattr(sys.modules[module], "__dict__", ()))
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)
    is_bare_folder = spec is not None and spec.loader is None and module == package
    return package in sys.modules or (spec is not None and not is_bare_folder)


def stays_in_users_code(path: str, module: nn.Module) -> bool:
    """Whether an attribute path leads only through submodules and the user's own objects and methods."""
    found: Any = module
    for name in path.split("."):
        owner = next((base for base in type(found).__mro__ if name in vars(base)), None)
        attributes = getattr(found, "__dict__", {})
        if name.startswith("__") or not (isinstance(found, nn.Module) or _is_users(type(found), module)):
            return False
        if name in attributes.get("_modules", {}) or name in attributes:
            found = getattr(found, name)
        elif owner and isinstance(vars(owner)[name], FunctionType) and (name == "forward" or _is_users(owner, module)):
            found = _METHOD
        else:
            return False
    return found is _METHOD or isinstance(found, nn.Module) or _is_users(type(found), module)


_METHOD = object()


def _is_users(cls: type, module: nn.Module) -> bool:
    """Whether the class is from the module's own package, or from a file that is in no installed library."""
    if is_library(cls.__module__):
        return False
    same_package = cls.__module__.partition(".")[0] == type(module).__module__.partition(".")[0]
    return same_package or is_users(cls.__module__)
