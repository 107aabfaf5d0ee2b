"""Notices every write to the tensors that a trace has read.

PyTorch takes a storage's copy-on-write mark off whenever it hands out a pointer to write through.
So a storage that keeps its mark is unchanged, and any other is hashed whole.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._native import digest

GPU_WORDS = 1 << 20  # A GPU hashes this many at a time.


@dataclass(eq=False)
class _Mark:
    version: int | None  # The tensor's, when it was marked.
    current: bool = True  # Whether it is still the storage's own. A storage may be marked again.


# None stands for a storage that cannot be marked, or that someone may have a bare pointer to.
_marks: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Mark | None]" = (
    weakref.WeakKeyDictionary()
)
_marking = threading.Lock()
_held = WeakIdKeyDictionary()  # The tensors that a TorchScript module holds too.


_is_marked: Any = getattr(torch._C, "_is_cow_tensor", None)
_is_current: Any = operator.attrgetter("current")


def _holders(tensor: Tensor) -> tuple[int, int]:
    """A view, a NumPy array, a DLPack capsule and an op that is under way each add to these."""
    storage = tensor.untyped_storage()
    return tensor._use_count() - (tensor in _held), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]


@functools.cache
def _sole_holder() -> tuple[int, int] | None:
    """What `_holders` gives for a tensor that no one else holds. None if marks do not work."""
    tensor = torch.zeros(1, device="cpu")
    try:
        torch._lazy_clone(tensor.detach())
        was_marked, holders = _is_marked(tensor), _holders(tensor)
        tensor.data.add_(1)
        return holders if was_marked and not _is_marked(tensor) else None
    except (AttributeError, RuntimeError, TypeError):
        return None


def _mark(tensor: Tensor) -> _Mark | None:
    """The storage's mark, which is new if it has lost the last. None if no mark would be proof."""
    if not _sole_holder():
        return None
    storage, version = tensor.untyped_storage(), None if tensor.is_inference() else tensor._version
    with _marking:
        if storage in _marks:
            last = _marks[storage]
            if not last or _is_marked(tensor):
                return last
            last.current = False
            if last.version == version:  # No op of PyTorch's accounts for the loss.
                _marks[storage] = None
                return None
        if _holders(tensor) != _sole_holder():
            return None
        try:
            torch._lazy_clone(tensor.detach())
            _marks[storage] = _Mark(version)
        except RuntimeError:  # The memory is a file's, another library's or shared.
            _marks[storage] = None
        return _marks[storage]


def _bytes(tensor: Tensor) -> Tensor:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


@functools.cache
def _coefficients(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, [GPU_WORDS], generator=generator, device="cpu").to(
        device
    )


def _weighted_sums(data: Tensor) -> list[Tensor]:
    """A multilinear hash, modulo 2^64, that leaves the data on its device."""
    whole = len(data) % 4 == data.storage_offset() % 4 == 0
    pieces = (data.view(torch.int32) if whole else data).split(GPU_WORDS)
    return [(it * _coefficients(data.device)[: len(it)]).sum() for it in pieces]


def digests(tensors: Iterable[Tensor]) -> list[Any]:
    """The host waits once for all those on a GPU."""
    results: list[Any] = []
    for tensor in tensors:
        plain = (
            tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        )
        data = tensor if plain else _bytes(tensor)
        results.append(
            digest(data.data_ptr(), data.nbytes) if data.is_cpu else _weighted_sums(data)
        )
    sums = [it for result in results if type(result) is list for it in result]
    numbers = iter(torch.stack([it.to(sums[0].device) for it in sums]).tolist() if sums else ())
    return [[next(numbers) for _ in it] if type(it) is list else it for it in results]


_LAYOUT: tuple[Any, ...] = (
    lambda tensor: weakref.ref(tensor.untyped_storage()),  # One that is replaced must be freed.
    *(Tensor.storage_offset, Tensor.size, Tensor.stride),
    operator.attrgetter("dtype"),
)


class Weights:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._layouts: list[list[Any]] = [[] for _ in _LAYOUT]
        self._digests: list[Any] = []
        self._marks: list[_Mark | None] = []

    def add(self, tensor: Tensor) -> Tensor:
        """Returns a copy of what the tensor holds now."""
        for reader, column in zip(_LAYOUT, self._layouts, strict=True):
            column.append(reader(tensor))
        self.tensors.append(tensor)
        self._marks.append(None)
        copy = tensor.detach().clone()
        self._digests += digests([copy])
        if _sole_holder():
            torch._lazy_clone(copy)
        return copy

    def allow_holder(self, tensor: Tensor) -> None:
        _held[tensor] = True

    def release(self, tensor: Tensor) -> None:
        """Lets it change."""
        kept = [it is not tensor for it in self.tensors]
        for column in (self.tensors, self._digests, self._marks, *self._layouts):
            column[:] = itertools.compress(column, kept)

    def unchanged(self, copies: Sequence[Tensor]) -> bool:
        """Whether the copies that `add` gave are as they were, now that the trace's ops have run.

        Some ops take a mark off though they only read, and PyTorch does that without a lock. Two
        threads of eager code would race, so what such an op reads is never marked.
        """
        for tensor, copy in zip(self.tensors, copies, strict=True):
            if _sole_holder() and not _is_marked(copy):
                with _marking:
                    _marks.setdefault(tensor.untyped_storage(), None)
        now = digests(copies)
        for copy in copies if _sole_holder() else ():  # The trace may run again.
            torch._lazy_clone(copy)
        return now == self._digests

    def hold(self) -> bool:
        """It also marks them, so ask only for a trace that stands."""
        with torch._C.DisableTorchFunction():
            for reader, column in zip(_LAYOUT, self._layouts, strict=True):
                if list(map(reader, self.tensors)) != column:
                    return False
            marks = list(self._marks)
            if all(marks) and all(map(_is_marked, self.tensors)) and all(map(_is_current, marks)):
                return True
            doubted = [
                i
                for i, (tensor, mark) in enumerate(zip(self.tensors, marks, strict=True))
                if not (mark and _is_marked(tensor) and mark.current)
            ]
            for i in doubted:
                marks[i] = _mark(self.tensors[i])
            # Hashing takes a pointer, which would cost a tensor its mark.
            now = (
                self.tensors[i].detach().clone() if marks[i] else self.tensors[i] for i in doubted
            )
            if digests(now) != [self._digests[i] for i in doubted]:
                return False
        self._marks = marks
        return True
