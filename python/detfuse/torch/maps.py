"""Feature maps on their way from one compiled module to another."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .nodes import name_of

# What can be asked of a tensor without reading it or its layout.
METADATA = {
    f"Tensor.{name}"
    for name in """device dim dtype element_size get_device grad grad_fn is_complex is_cpu is_cuda
    is_floating_point is_leaf is_meta is_mps is_nested is_quantized is_sparse is_xpu layout ndim
    ndimension requires_grad __hash__""".split()
} | {"torch.is_complex", "torch.is_floating_point", "torch.result_type"}
SIZES = {f"Tensor.{name}" for name in ("shape", "size", "numel", "nelement", "__len__")}
SIZES.add("torch.numel")
_KEEPS_LAYOUT = METADATA | SIZES | {"Tensor.is_contiguous"}  # Strides would go stale.


class _Live(threading.local):
    def __init__(self) -> None:
        self.maps: weakref.WeakValueDictionary[int, Map] = weakref.WeakValueDictionary()


_live = _Live()


class Map(torch.Tensor):
    """A channels-last tensor that PyTorch would have made contiguous.

    Code that is not compiled may count on that, as `view` does. So the first op of PyTorch's to
    read it turns it, in place, into the plain tensor that such code expects.
    """

    fixed_axes: set[int]  # Those whose extents are the same in every call.

    @staticmethod
    def mark(tensor: Any, fixed_axes: set[int]) -> None:
        tensor.__class__, tensor.fixed_axes = Map, fixed_axes
        _live.maps[id(tensor)] = tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in _KEEPS_LAYOUT:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if not settle([args, *kwargs.values()]):
            return torch._C._disabled_torch_function_impl(func, types, tuple(args), kwargs)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle([self])
        return self.__reduce_ex__(protocol)


def settle(items: Iterable[Any]) -> bool:
    """Makes plain tensors of the maps among these, and tells whether there were any."""
    found = False
    for item in items:
        if isinstance(item, list | tuple):
            found |= settle(item)
        elif type(item) is Map:
            with torch._C.DisableTorchFunctionSubclass():
                with torch.inference_mode(item.is_inference()):
                    item.data = item.detach().contiguous()
            item.__class__ = torch.Tensor  # type: ignore[assignment]
            vars(item).pop("fixed_axes", None)
            found = True
    return found


def settle_all() -> None:
    """Those that this thread made."""
    settle([*_live.maps.values()])
    _live.maps.clear()
