"""Look inside one trial call: which modules run, which tensors are written to, and what an argmax was taken of."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rl_eval_callback.policies.journal import Journal

_COMPARISONS = ("gt", "lt", "ge", "le")
_RANKINGS = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort"})
_HIDES_ITS_INPUT = _RANKINGS | {
    *("multinomial", "sign", "round", "long", "int", "bernoulli", "bucketize", "searchsorted"),
    *("numpy", "__array__", "tolist", "item"),
    *_COMPARISONS,
    *(f"__{name}__" for name in _COMPARISONS),
}
_WRITES = frozenset({"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__"})


class Choice(NamedTuple):
    """Floats that a choice was made from. A small change or a NaN shows here, but not in the choice."""

    floats: torch.Tensor
    ranked: bool
    """Whether only their order counts."""


class Trace(TorchFunctionMode):
    def __init__(self, journal: Journal, adopt: Callable[[nn.Module], None]) -> None:
        """`adopt` hears of each module before it runs."""
        super().__init__()
        self.calls: list[tuple[nn.Module, tuple[Any, ...]]] = []
        """Each module that ran, with its arguments."""
        self.choices: list[Choice] = []
        self._journal, self._adopt = journal, adopt
        self._thread = threading.get_ident()

    def __enter__(self) -> Self:
        self._hook = nn.modules.module.register_module_forward_pre_hook(self._on_module)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._hook.remove()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        for target in _tensors(first if in_place else kwargs.get("out")):
            self._journal.before_write(target)
        if name == "backward":
            self._journal.before_backward()
        if name in _HIDES_ITS_INPUT and isinstance(first, torch.Tensor) and first.is_floating_point():
            self.choices.append(Choice(first.detach().clone(), ranked=name in _RANKINGS))
        return function(*args, **kwargs)

    def _on_module(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._adopt(module)
            self.calls.append((module, arguments))


def _tensors(value: object) -> list[torch.Tensor]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]
