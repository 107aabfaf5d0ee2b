"""Counts the multiply-adds of a call, both the compiled ones and those that PyTorch computes.

It follows PyTorch's functions, and only inside modules. A mode at the level of ATen's operators
would see more, but breaks `torch.jit.trace` and the graphs that it has made.
"""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from .capture.aliases import VIEWS
from .capture.nodes import Node
from .capture.purity import TENSORS
from .costs import products

MAX_CALLS = 64  # Of outermost modules. A method may run a whole video, which must not be slowed.


def _is_dense(item: Any) -> bool:
    return type(item) in TENSORS and not item.is_nested


def _first(result: Any) -> Any:
    """Its first item, and so on."""
    items = [*result.values()] if isinstance(result, dict) else result
    return _first(items[0]) if isinstance(items, list | tuple) and items else result


def _minds_modes(module: nn.Module) -> bool:
    """Under any mode these leave their fused kernels, which give other values for padding."""
    return any(
        isinstance(it, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        or (isinstance(it, nn.MultiheadAttention) and it.batch_first)
        for it in module.modules()
    )


def _estimate(owner: Any, result: Any) -> int:
    """For code that no mode can see: each weight is used once for each position of the result."""
    if not _is_dense(first := _first(result)) or first.dim() < 2:
        return 0
    channels = first.shape[1 if first.dim() > 3 else -1]
    return owner.count_weights() * first.numel() // max(channels, 1)


class Meter(TorchFunctionMode):
    """Puts what PyTorch computes down to its `owner`, a dispatcher."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self.key, self.calls = key, 0  # The key is its session's.
        self.owner: Any = None
        self.owners: set[Any] = set()
        self.compiled = 0
        self.between: Counter[Node] = Counter()  # Those that specialisations leave, by their ops.
        self.left: Counter[Any] = Counter()  # Multiply-adds, by their owners.
        self.elements: Counter[Any] = Counter()  # Those that each owner's ops have written.

    @property
    def total(self) -> int:
        return self.compiled + self.left.total()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling() or torch._C._get_tracing_state():
            return result
        verb = getattr(func, "__name__", "").partition(".")[0]
        with torch._C.DisableTorchFunction():
            if _is_dense(first := _first(result)) and verb not in VIEWS:
                given = [*args, *(kwargs or {}).values()]
                shapes = [it.shape for it in given if _is_dense(it)]
                self.elements[self.owner] += first.numel()
                with contextlib.suppress(LookupError, ValueError):  # An op may have any name.
                    terms: Any = products(verb, args, shapes, first.shape)
                    self.left[self.owner] += sum(map(math.prod, terms))
        return result

    def run(self, owner: Any, module: nn.Module | None, call: Callable[[], Any]) -> Any:
        """Makes a call of `owner`, which may be that of a module."""
        outer, self.owner, before = self.owner, owner, self.total
        self.owners.add(owner)
        self.calls += outer is None
        try:
            with self._following(module is None or not _minds_modes(module)):
                result = call()
            if self.total == before and not owner.served:
                with torch._C.DisableTorchFunction():
                    self.left[owner] += _estimate(owner, result)
            return result
        finally:
            self.owner = outer

    @contextlib.contextmanager
    def _following(self, wanted: bool) -> Iterator[None]:
        """It stays as it is under another tool's mode."""
        modes = torch.overrides._get_current_function_mode_stack()
        if wanted and self not in modes and all(type(it) in (Meter, DeviceContext) for it in modes):
            with self:
                yield
        elif not wanted and modes[-1:] == [self]:
            with torch.overrides._pop_mode_temporarily():
                yield
        else:
            yield

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        outer, _active.meters = _active.meters, (*_active.meters, self)
        try:
            yield
        finally:
            _active.meters = outer


class _Active(threading.local):
    meters: tuple[Meter, ...] = ()  # One optimized model may call another.


_active = _Active()


def active() -> list[Meter]:
    """Those that are inside a call of a module."""
    return [it for it in _active.meters if it.owner is not None]


def find(key: int) -> Meter | None:
    """A session's, unless it has seen enough."""
    for it in _active.meters:
        if it.key == key and (it.owner is not None or it.calls < MAX_CALLS):
            return it
    return None


def add(node: Node, count: int, compiled: bool) -> None:
    """For an op of a specialisation."""
    for meter in active():
        if compiled:
            meter.compiled += count
        else:
            meter.left[meter.owner] += count
            meter.between[node] += count


def count_as_compiled(owner: Any) -> None:
    """Its own code has run for the last time."""
    for meter in active():
        meter.compiled += meter.left.pop(owner, 0)


def is_little(meter: Meter) -> bool:
    """Whether less than half is compiled, of what the user has not excluded."""
    if not meter.total:
        return not any(
            it.specialisations or it.fails_when_empty or it.excluded for it in meter.owners
        )
    excluded = sum(count for it, count in (meter.left + meter.between).items() if it.excluded)
    return 2 * meter.compiled < meter.total - excluded
