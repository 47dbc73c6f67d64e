"""Look inside one trial call: which modules run, which tensors are written to, and what an argmax was taken of."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from rl_eval_callback.policies.copying.tensors import WRITERS

_COMPARISONS = ("gt", "lt", "ge", "le")
_RANKINGS = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort"})
_HIDES_ITS_INPUT = _RANKINGS | {
    *("multinomial", "sign", "round", "long", "int", "bernoulli", "bucketize", "searchsorted"),
    *("numpy", "__array__", "tolist", "item"),
    *_COMPARISONS,
    *(f"__{name}__" for name in _COMPARISONS),
}
_VALUES_TO_KEEP = 2**18
"""The most values that are kept of a call's choices. The latest stay, since the action is made from those."""


class Choice(NamedTuple):
    """Floats that a choice was made from. A small change or a NaN shows here, but not in the choice."""

    floats: torch.Tensor
    ranked: bool
    """Whether only their order counts."""


class Trace(TorchFunctionMode):
    """Records what one call does. It keeps no layer's input, so it needs about the memory of a plain call."""

    def __init__(
        self, before_write: Callable[[torch.Tensor], None], before_module: Callable[[nn.Module], None]
    ) -> None:
        super().__init__()
        self.modules: dict[nn.Module, None] = {}
        """The modules that ran, in the order of their first calls."""
        self.choices: list[Choice] = []
        self._values = 0
        self._before_write, self._before_module = before_write, before_module

    def __enter__(self) -> Self:
        self._hook = hearing_modules(self._on_module)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._hook.remove()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        if writes_its_first_argument(name, kwargs) or "out" in kwargs:
            for target in _tensors(kwargs.get("out", first)):
                self._before_write(target)
        elif name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:  # It rescales the weights.
            self._before_write(args[1])
        if name in _HIDES_ITS_INPUT and isinstance(first, torch.Tensor) and first.is_floating_point():
            self._note(Choice(first.detach().clone(), ranked=name in _RANKINGS))
        return function(*args, **kwargs)

    def _note(self, choice: Choice) -> None:
        self.choices.append(choice)
        self._values += choice.floats.numel()
        while self._values > _VALUES_TO_KEEP and len(self.choices) > 1:
            self._values -= self.choices.pop(0).floats.numel()

    def _on_module(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if module not in self.modules:
            self._before_module(module)
            self.modules[module] = None


def hearing_modules(listen: Callable[[nn.Module, tuple[Any, ...]], object]) -> RemovableHandle:
    """Call `listen` before each module that this thread calls, until the handle is removed."""
    thread = threading.get_ident()

    def hook(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            listen(module, arguments)

    return nn.modules.module.register_module_forward_pre_hook(hook)


def hearing_outputs(listen: Callable[[nn.Module, tuple[Any, ...], Any], None]) -> RemovableHandle:
    """Call `listen` after each module that this thread calls, until the handle is removed."""
    thread = threading.get_ident()
    return nn.modules.module.register_module_forward_hook(
        lambda *call: listen(*call) if threading.get_ident() == thread else None
    )


def writes_its_first_argument(name: str, keywords: dict[str, Any]) -> bool:
    return (
        name in WRITERS
        or (name.endswith("_") and not name.endswith(("__", "grad_")))
        or keywords.get("inplace") is True
    )


def _tensors(value: object) -> list[torch.Tensor]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]
