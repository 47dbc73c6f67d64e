"""Tensors in a private copy. Small ones are copied. Weights and large tensors are borrowed until written.

A borrowed tensor is another object on the same memory. Torch's layers only hand it to their kernels, at little cost.
Code that writes to it calls one of its methods, and those first move it to memory of its own.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import nn

from rl_eval_callback.support.trees import is_lazy
from rl_eval_callback.support.walking.pruning import LARGEST_LIGHT_ARRAY

Replacements = Mapping[int, torch.Tensor]
"""Tensors to play in place of the user's, such as their averages, by the `id` of the user's tensor."""

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
WRITERS = frozenset(
    {
        *(name for name in dir(torch.Tensor) if name.endswith("_") and not name.endswith("__")),
        *(f"__i{name}__" for name in _OPERATORS),
        "__setitem__",
    }
    - {"requires_grad_", "detach_"}
)
_LEAVE_TORCH = ("numpy", "__array__", "__dlpack__")
"""The methods that hand the memory to other libraries. They count as writes, since we cannot see what follows."""
_VIEWS = (
    *("__getitem__", "detach", "view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "unflatten"),
    *("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "permute", "movedim", "narrow", "select", "diagonal"),
    *("as_strided", "unfold", "split", "chunk", "unbind"),
)
_VIEW_PROPERTIES = ("data", "T", "mT", "H", "mH")


class Borrowed:
    """Mixed into the class of a borrowed tensor."""

    __torch_function__ = nn.Parameter.__torch_function__  # Switched off, which keeps torch on its fast paths.
    _loans: "Loans | None" = None
    lender: Any
    """The class of the user's tensor."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return self._as_lenders().__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return self._as_lenders(clones=True)

    def _as_lenders(self: Any, clones: bool = False) -> torch.Tensor:
        values = torch.Tensor.detach(self)
        return _of_class(self.lender, values.clone() if clones else values, self.requires_grad)


class Loans:
    """The tensors of one copy. Those that share memory in the original do so in the copy."""

    def __init__(self, replacements: Replacements) -> None:
        self._replacements = replacements
        self._borrowers: dict[int, dict[int, ref[torch.Tensor]]] = {}
        """The tensors on each piece of memory that is still the user's, by its address."""
        self._cloned: dict[int, tuple[torch.Tensor, torch.UntypedStorage]] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self.on_write: Callable[[torch.Tensor], object] = lambda tensor: None

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        source = self._replacements.get(id(tensor), tensor)
        is_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
        if not is_dense(source):
            return source if is_weight or is_lazy(source) else source.detach().clone()
        values, cls = source.data, type(tensor)
        values = values if source is tensor else values.to(tensor.device, tensor.dtype)
        cls = tensor.lender if isinstance(tensor, Borrowed) else cls
        storage = values.untyped_storage()
        address = storage.data_ptr()
        is_large = storage.nbytes() > LARGEST_LIGHT_ARRAY * values.element_size()
        if address in self._cloned or not (is_weight or is_large or address in self._borrowers):
            if address not in self._cloned:
                self._cloned[address] = values, storage.clone()
            new = _of_class(cls, _on(self._cloned[address][1], values), is_weight and tensor.requires_grad)
        else:
            values = _on(storage, values) if values.is_inference() else values
            new = self._lend(_of_class(_borrowing(cls), values, is_weight and tensor.requires_grad), address)
            self._versions.append((new, new._version))
        return new

    def close(self) -> None:
        self._cloned, self._versions, self.on_write = {}, [], lambda tensor: None

    def is_borrowed(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Borrowed) and address_of(tensor) in self._borrowers

    def before_write(self, tensor: torch.Tensor) -> None:
        """Move a borrowed tensor, and all that share its memory, to memory of their own."""
        self.on_write(tensor)
        is_ours = isinstance(tensor, Borrowed) or isinstance(tensor._base, Borrowed)
        if not is_ours or (address := address_of(tensor)) not in self._borrowers:
            return
        own = tensor.untyped_storage().clone()
        for each in (*(borrower() for borrower in self._borrowers.pop(address).values()), tensor):
            if each is not None and address_of(each) == address:
                _DATA.__set__(each, _on(own, each))

    def was_bypassed(self) -> bool:
        """Whether a borrowed tensor was written to without its methods, as by `out=`."""
        return any(each._version != version and self.is_borrowed(each) for each, version in self._versions)

    def lend_view(self, result: Any) -> Any:
        """Mark the result of a borrowed tensor's method as borrowed too, if it is on the same memory."""
        if isinstance(result, tuple):
            return tuple(map(self.lend_view, result))
        if (address := address_of(result)) not in self._borrowers:
            return result
        return self._lend(
            result if isinstance(result, Borrowed) else result.as_subclass(_borrowing(torch.Tensor)), address
        )

    def _lend(self, tensor: Any, address: int) -> torch.Tensor:
        tensor._loans = self
        # By `id`, so that the view that each step makes takes the place of an earlier step's.
        self._borrowers.setdefault(address, {})[id(tensor)] = ref(tensor)
        return tensor  # type: ignore[no-any-return]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is plain values in one piece of memory."""
    if is_lazy(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj()
    return tensor.layout is torch.strided and not unusual and tensor.numel() > 0


def address_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Inside `vmap`, a tensor has no memory.
        return 0


_DATA = vars(torch._C.TensorBase)["data"]


def _on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _of_class(cls: Any, values: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A leaf tensor of that class on the same memory, made as `nn.Parameter` makes one."""
    return torch.Tensor._make_subclass(cls, values, requires_grad)  # type: ignore[no-any-return]


@lru_cache(maxsize=64)
def _borrowing(cls: type) -> type:
    members: dict[str, Any] = {"lender": cls, "__module__": cls.__module__}
    members |= {name: _writer(getattr(cls, name)) for name in (*WRITERS, *_LEAVE_TORCH) if hasattr(cls, name)}
    members |= {name: _viewer(getattr(cls, name)) for name in _VIEWS}
    members |= {name: property(_viewer(getattr(cls, name).__get__)) for name in _VIEW_PROPERTIES}
    members["data"] = members["data"].setter(_set_data)
    if cls.__torch_function__ not in (nn.Parameter.__torch_function__, torch.Tensor.__torch_function__):  # type: ignore[attr-defined]
        members["__torch_function__"] = cls.__torch_function__  # type: ignore[attr-defined]
    return type(cls.__name__, (Borrowed, cls), members)


def _writer(method: Callable[..., Any]) -> Callable[..., Any]:
    def write(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        if tensor._loans is not None:
            tensor._loans.before_write(tensor)
        return method(tensor, *arguments, **keywords)

    return write


def _viewer(method: Callable[..., Any]) -> Callable[..., Any]:
    def view(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(tensor, *arguments, **keywords)
        return result if tensor._loans is None else tensor._loans.lend_view(result)

    return view


def _set_data(tensor: Any, values: torch.Tensor) -> None:
    """Assign a borrowed tensor's `data`. The new values may be borrowed too, as when an average is swapped in."""
    _writer(_DATA.__set__)(tensor, values)
    if tensor._loans is not None:
        tensor._loans.lend_view(tensor)
