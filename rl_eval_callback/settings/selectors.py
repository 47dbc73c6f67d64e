"""Pick the policy, the normalizer and the counter out of a module."""

import pkgutil
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any

from rl_eval_callback.errors import EvalError, did_you_mean, quote


def is_function_of_module(selector: Any) -> bool:
    return isinstance(selector.func if isinstance(selector, partial) else selector, FunctionType | attrgetter)


def select(setting: str, selector: Any, module: Any) -> Any:
    """What a selector picks from the module.

    A text is an attribute path, and a plain function is called with the module. Anything else stands for itself.
    """
    if isinstance(selector, str):
        selected = _follow(setting, selector, module)
    elif is_function_of_module(selector):
        try:
            selected = selector(module)
        except Exception as error:
            raise EvalError(
                f"The function given as `{setting}` is called with the module, and raised {quote(error)}. If it is "
                f"itself the {setting}, make it a method of the module and give that method's name."
            ) from error
    else:
        return selector
    if selected is None:
        raise EvalError(f"`{setting}={selector!r}` gives None. It must be set by the end of `on_train_start`.")
    return selected


def imported(setting: str, value: Any) -> Any:
    """What a `package.module:name` stands for. Anything else is itself."""
    if not isinstance(value, str) or ":" not in value:
        return value
    try:
        return pkgutil.resolve_name(value.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise EvalError(f"`{setting}={value!r}` cannot be imported: {quote(error)}") from error


def function_named(setting: str, value: Any, module: Any = None) -> Any:
    """The function that a value names: itself, its `package.module:name`, or an attribute path on the module."""
    value = imported(setting, value)
    if isinstance(value, str) and module is not None:
        value = _follow(setting, value.removeprefix("self."), module)
    if not callable(value):
        raise EvalError(f"`{setting}` must be a function, or its import path as `package.module:name`, not {value!r}.")
    return value


def _follow(setting: str, path: str, module: Any) -> Any:
    found = module
    for name in path.split("."):
        if isinstance(found, dict) and name in found:
            found = found[name]
        elif isinstance(found, list | tuple) and name.isdigit() and int(name) < len(found):
            found = found[int(name)]
        else:
            try:
                found = getattr(found, name)
            except AttributeError as error:
                hint = did_you_mean(name, {*dir(found)}) or f" ({error})"
                raise EvalError(
                    f"`{setting}={path!r}`: {type(found).__name__} has no attribute {name!r}.{hint}"
                ) from None
    return found
