"""Holds one run's results against another's."""

from collections.abc import Sequence
from typing import Any

import torch

PIECE = 1 << 22  # Tensors are compared this many elements at a time. Pasted masks are huge.


def is_far(got: Any, wanted: Any, tolerance: float) -> bool:
    """Whether a tensor is off by more than this share of its length as a vector. Anything else must
    be equal."""
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return isinstance(got, torch.Tensor) or isinstance(wanted, torch.Tensor) or got != wanted
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return True
    if torch.equal(got, wanted):
        return False
    error = size = 0.0
    for pieces in zip(*(it.reshape(-1).split(PIECE) for it in (got, wanted)), strict=True):
        a, b = (it.double().nan_to_num(0, 0, 0) for it in pieces)
        error, size = error + (a - b).square().sum(), size + b.square().sum()
    return bool(error**0.5 > tolerance * (size**0.5 + 1e-5))


def is_beyond_rounding(got: Any, wanted: Any, tolerance: float) -> bool:
    """As `is_far`, but integers, infinities and the places of NaNs must be the very same."""
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return is_far(got, wanted, tolerance)
    if got.is_complex() and wanted.is_complex():
        got, wanted = (torch.view_as_real(it.resolve_conj()) for it in (got, wanted))
    if is_far(got, wanted, tolerance):
        return True
    if not got.is_floating_point():
        return not torch.equal(got, wanted)
    tests = torch.isnan, torch.isposinf, torch.isneginf
    return not all(torch.equal(test(got), test(wanted)) for test in tests)


def shared_memory(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each, the place of the first that shares its memory."""
    storages = (it.untyped_storage() for it in tensors)
    spans = [(it.data_ptr(), it.data_ptr() + it.nbytes()) for it in storages]
    return [
        next((j for j, it in enumerate(spans) if max(start, it[0]) < min(end, it[1])), i)
        for i, (start, end) in enumerate(spans)
    ]
