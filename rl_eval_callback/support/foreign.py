"""Inspect objects that are not ours, and patch them for a while, without importing their libraries."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import lru_cache
from operator import is_not
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from rl_eval_callback.support.installed import is_installed

if TYPE_CHECKING:
    import torch

Env: TypeAlias = Any
"""An env of any library, single or batched, with its wrappers."""
Policy: TypeAlias = Any
"""Whatever the user passed as a policy: a module, a function, a method or an object."""

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "numpy", "tensordict", "gymnasium", "wandb", "omegaconf"),
    *(*_LIGHTNING, "lightning_utilities", "rl_eval_callback"),
}
_parameters: WeakKeyDictionary[object, tuple[Any, dict[str, inspect.Parameter]]] = WeakKeyDictionary()
_ACTING = ("act", "get_action", "select_action", "predict")


@lru_cache(maxsize=1024)
def lineage(cls: type) -> frozenset[str]:
    """The names of a class and of its bases."""
    return frozenset(base.__name__ for base in cls.__mro__)


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` for a library that we do not import."""
    cls: type = type(value)
    return not lineage(cls).isdisjoint(class_names)


def is_lightnings(value: object, *class_names: str) -> bool:
    """`isinstance` for Lightning's classes, in either namespace. Users often give their own the same names."""
    return any(base.__name__ in class_names and package_of(base) in _LIGHTNING for base in type(value).__mro__)


def overrides_hook(cls: type, hook: str) -> bool:
    """Whether a LightningModule's class has other code for it than Lightning's."""
    return package_of(defining_class(cls, hook)) not in _LIGHTNING


def can_be_looked_at(value: object) -> bool:
    """Whether the value is safe to inspect. A dead proxy or a missing dependency's stub raises at `isinstance`."""
    try:
        return isinstance(value.__class__, type)
    except Exception:
        return False


def package_of(definition: object) -> str:
    """The top-level package that a class or a function comes from."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_library(module_name: str | None) -> bool:
    """Whether the module belongs to Python or to a library that we are built on."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


def has_library_class(value: object) -> bool:
    return is_library(package_of(type(value)))


def is_users(module_name: str | None) -> bool:
    """Whether the module is the user's own file, and did not come with Python or with a package."""
    if is_library(module_name):
        return False
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return not (isinstance(file, str) and is_installed(file))


def is_users_function(function: FunctionType) -> bool:
    """Whether the user wrote it. A decorator's wrapper, or code generated under the user's name, is not theirs."""
    module, file = function.__globals__.get("__name__"), function.__code__.co_filename
    return is_users(module) and (file == function.__globals__.get("__file__") or module == "__main__")


def is_env(value: object) -> bool:
    cls: type = type(value)
    verdict = _is_env_class(cls)
    return hasattr(value, "num_envs") if verdict is None else verdict


@lru_cache(maxsize=1024)
def _is_env_class(cls: type) -> bool | None:
    if not hasattr(cls, "step") or not hasattr(cls, "reset"):
        return False
    if lineage(cls) & {"Env", "VectorEnv", "VecEnv", "EnvBase"}:
        return True
    # An agent may have `step`, `reset` and `num_envs` too.
    return False if "Module" in lineage(cls) or any(hasattr(cls, name) for name in _ACTING) else None


def defining_class(cls: type, name: str) -> type | None:
    for base in cls.__mro__:  # Quicker than a generator, and reading a distribution asks at every step.
        if name in base.__dict__:
            return base
    return None


@lru_cache(maxsize=1024)
def slots_of(cls: type) -> dict[str, Any]:
    bases = (base for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: member for base in bases for name, member in vars(base).items() if inspect.ismemberdescriptor(member)}


def signature_of(function: Any) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # By default it evaluates the annotations, which may name what only a type checker imports.
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """The parameters of a function, or of a module's `forward`. They are empty if Python cannot tell them."""
    try:
        function = function.forward if is_a(function, "Module") else function
        if type(function) is not MethodType or type(method := function.__func__) is not FunctionType:
            return dict(signature_of(function).parameters)
        # Each evaluation asks several times, and `inspect` is slow.
        defaults = method.__defaults__, method.__kwdefaults__
        if method not in _parameters or any(map(is_not, _parameters[method][0], defaults)):
            _parameters[method] = defaults, dict(signature_of(function).parameters)
        return dict(_parameters[method][1])
    except (TypeError, ValueError, AttributeError):  # TorchScript and C functions.
        return {}


def is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def has_forward(module: object) -> bool:
    owner = defining_class(type(module), "forward")
    return "forward" in vars(module) or (owner is not None and not _is_abstract_module(owner))


def _is_abstract_module(cls: type) -> bool:
    return cls.__name__ in ("Module", "LightningModule") and is_library(cls.__module__)


def uncompiled(value: Any) -> Any:
    """The module or function that `torch.compile` wrapped, or the value itself."""
    if isinstance(value, FunctionType):
        return vars(value).get("_torchdynamo_orig_callable", value)
    return value._orig_mod if is_a(value, "OptimizedModule") else value


def unwrapped(policy: Policy) -> Policy:
    """The policy without the wrappers that compile it or that would talk to other ranks."""
    inner = policy.module if is_a(policy, "DistributedDataParallel", "_FabricModule") else uncompiled(policy)
    return policy if inner is policy else unwrapped(inner)


def has_float64(device: "torch.device") -> bool:
    """Whether the device supports float64. Apple's GPUs do not."""
    return device.type != "mps"


@contextmanager
def patched(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute, or shadow a method, on one instance for a while."""
    own = getattr(target, "__dict__", {})
    shadows_class = name not in own and not hasattr(getattr(type(target), name, None), "__set__")
    before = None if shadows_class else getattr(target, name)
    # Not `setattr`: modules and wrappers redirect it.
    object.__setattr__(target, name, value)
    try:
        yield
    finally:
        if shadows_class:
            own.pop(name, None)
        else:
            object.__setattr__(target, name, before)


def is_config(value: object) -> bool:
    return is_dataclass(value) or is_a(value, "Namespace", "SimpleNamespace", "DictConfig", "ListConfig")
