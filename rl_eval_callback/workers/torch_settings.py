"""Torch's process-wide settings that can change a result."""

import sys
from contextlib import ExitStack
from typing import Any

_DEFAULTS = ("float32", "highest", (False, False), (False, False, True))


def torch_settings() -> tuple[Any, ...]:
    if (torch := sys.modules.get("torch")) is None:
        return _DEFAULTS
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


def apply_torch_settings(settings: tuple[Any, ...], stack: ExitStack) -> None:
    """Apply these settings until the stack closes."""
    if settings != (before := torch_settings()):
        stack.callback(_set, before)
        _set(settings)


def _set(settings: tuple[Any, ...]) -> None:
    import torch

    dtype, precision, (deterministic, warn_only), cudnn = settings
    torch.set_default_dtype(getattr(torch, dtype))
    torch.set_float32_matmul_precision(precision)
    if torch_settings()[2] != (deterministic, warn_only):  # Setting it imports the compiler.
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = cudnn
