"""Counts the multiply-adds of a call, both the compiled ones and those that PyTorch computes."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .capture.purity import TENSORS
from .rules.builder import Dim

PRODUCTS = {"__matmul__", "bmm", "dot", "linear", "matmul", "mm", "mv"}
MAX_CALLS = 64  # A method may run a whole video or a training, which must not all be slowed.
FUSED_ATTENTION = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


def products(
    verb: str, args: Sequence[Any], shapes: Sequence[Sequence[Dim]], result: Sequence[Dim]
) -> list[list[Dim]]:
    """An op's multiply-adds, as a sum of products. `shapes` are those of its tensors."""
    if "conv" in verb and len(shapes) > 1 and len(shapes[1]) > 2:
        transposed = "transpose" in verb or verb.endswith("convolution") and args[6] is True
        return [[*(shapes[0] if transposed else result), *shapes[1][1:]]]
    if verb in PRODUCTS or verb in ("addmm", "baddbmm"):
        return [[*result, shapes[0 if verb in PRODUCTS else 1][-1]]]
    if "scaled_dot_product" in verb:
        return [[*it, shapes[1][-2]] for it in (shapes[0], result)]
    if verb in FUSED_ATTENTION:
        tokens, weights = shapes[0][:-1], [it for it in shapes[1:] if len(it) == 2]
        return [[2, *shapes[0], tokens[-1]], *([*tokens, *it] for it in weights)]
    if verb == "einsum" and len(shapes) == 2 and isinstance(args[0], str):
        terms = args[0].replace(" ", "").partition("->")[0].replace("...", ".").split(",")
        extents: dict[Any, Dim] = {}
        for term, shape in zip(terms, shapes, strict=True):
            before, _, after = term.partition(".")
            spare = range(len(shape) - len(before) - len(after), 0, -1)
            extents |= {
                k: it for k, it in zip([*before, *spare, *after], shape, strict=True) if it != 1
            }
        return [[*extents.values()]]
    return []


class Meter(TorchDispatchMode):
    """Sees the ops that PyTorch runs in one call, and puts each down to the current `owner`."""

    supports_higher_order_operators = True

    def __init__(self, session: Any) -> None:
        super().__init__()
        self.key = id(session)
        self.owner: Any = None
        self.owners: set[Any] = set()
        self._calls = 0  # Of outermost modules.
        self.compiled = 0
        self.excluded = 0  # Those that a compiled owner leaves because the user has asked for it.
        self.left: Counter[Any] = Counter()  # Multiply-adds, by their owners.
        self.elements: Counter[Any] = Counter()  # Those that each owner's ops have written.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That would import it, which takes seconds."""
        return False

    @property
    def total(self) -> int:
        return self.compiled + self.left.total()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # Such a mode has seen the op already.
            result = func(*args, **kwargs or {})
            first = result[0] if type(result) is tuple and result else result
            if _is_dense(first) and not getattr(func, "is_view", True):
                verb = func.__name__.partition(".")[0].rstrip("_")
                tensors = args[1] if verb == "einsum" else args
                shapes = [it.shape for it in tensors if _is_dense(it)]
                self.elements[self.owner] += first.numel()
                with contextlib.suppress(LookupError):  # Another library's op may have any name.
                    terms = products(verb, args, shapes, first.shape)
                    self.left[self.owner] += sum(map(math.prod, terms))  # type: ignore[assignment]
        return result

    @contextlib.contextmanager
    def owned_by(self, owner: Any) -> Iterator[None]:
        outer, self.owner = self.owner, owner
        self.owners.add(owner)
        try:
            yield
        finally:
            self.owner = outer
            self._calls += outer is None
            if self._calls >= MAX_CALLS and outer is None:
                self._stop()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """The mode's own `with` would also set flags for all threads."""
        _active.meters += (self,)
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            self._stop()

    def _stop(self) -> None:
        count = torch._C._len_torch_dispatch_stack()
        if count and torch._C._get_dispatch_stack_at(count - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)
            _active.meters = tuple(it for it in _active.meters if it is not self)


def _is_dense(item: Any) -> bool:
    return type(item) in TENSORS and not item.is_nested


class _Active(threading.local):
    meters: tuple[Meter, ...] = ()  # One optimized model may call another.


_active = _Active()


def percent(part: int, whole: int) -> str:
    """Only all is 100%, and only nothing is 0%."""
    tenths = 1000 * part // max(whole, 1)
    return "under 0.1%" if part and not tenths else f"{tenths / 10:g}%"


def active() -> tuple[Meter, ...]:
    return _active.meters


def add(count: int, compiled: bool, excluded: bool) -> None:
    for meter in _active.meters:
        meter.excluded += count * excluded
        if compiled:
            meter.compiled += count
        else:
            meter.left[meter.owner] += count


def count_as_compiled(owner: Any) -> None:
    """Its own code has run for the last time."""
    for meter in _active.meters:
        meter.compiled += meter.left.pop(owner, 0)
