"""State that pickling by name would lose: a worker imports modules afresh, with the values that they have at import."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

TORCH_DEFAULTS = ("float32", "highest", (False, False), (False, False, True))


@dataclass
class Globals:
    values: dict[tuple[str, ...], object] = field(default_factory=dict)
    """By a module's name and an attribute path in it."""
    torch_settings: tuple[Any, ...] = field(default_factory=lambda: torch_settings())

    def apply(self, stack: ExitStack) -> bool:
        """To the modules that are imported by now; closing the stack undoes it. True if that changed anything."""
        if self.torch_settings != (before := torch_settings()):
            stack.callback(_set_torch, before)
            _set_torch(self.torch_settings)
        changed = False
        for module, *path, name in [key for key in self.values if key[0] in sys.modules]:
            value = self.values.pop((module, *path, name))
            with suppress(AttributeError, TypeError):  # A class may be immutable, or exist only in the parent.
                owner = reduce(getattr, path, sys.modules[module])
                own = getattr(owner, name, None)
                setattr(owner, name, value)
                stack.callback(setattr, owner, name, own)
                changed |= type(own) is not type(value) or _differ(own, value)
        return changed


def torch_settings() -> tuple[Any, ...]:
    """Those that can change a result."""
    if (torch := sys.modules.get("torch")) is None:
        return TORCH_DEFAULTS
    cudnn = torch.backends.cudnn
    try:
        precision, tf32 = torch.get_float32_matmul_precision(), cudnn.allow_tf32
    except RuntimeError:  # They were set by backend, and torch then refuses to sum them up.
        precision, tf32 = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision == "tf32"
        precision = "high" if precision == "tf32" else "highest"
    return (
        str(torch.get_default_dtype()).removeprefix("torch."),
        precision,
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        (cudnn.deterministic, cudnn.benchmark, tf32),
    )


def _set_torch(settings: tuple[Any, ...]) -> None:
    import torch

    dtype, precision, (deterministic, warn_only), cudnn = settings
    torch.set_default_dtype(getattr(torch, dtype))
    torch.set_float32_matmul_precision(precision)
    if torch_settings()[2] != (deterministic, warn_only):  # Setting it imports the compiler.
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = cudnn


def _differ(one: object, other: object) -> bool:
    return repr(getattr(one, "__dict__", one)) != repr(getattr(other, "__dict__", other))
