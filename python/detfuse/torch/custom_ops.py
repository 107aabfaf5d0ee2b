"""detfuse's kernels as PyTorch operators, under `torch.ops.detfuse`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arrays import Torch
from .._model import Model
from .._reports import InvalidError
from .capture.nodes import CHANNELS_LAST, Meta
from .options import Options
from .rules.builder import Builder, Dim, Unsupported
from .rules.lowering import RULES
from .rules.numerics import Numerics


class _Port(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None for a free extent.
    channels_last: bool


@functools.lru_cache(256)
def _compile(name: str, device: torch.device, described: tuple[Any, ...]) -> Model:
    b = Builder(_native.Graph(), Numerics())
    b.graph.set_source(name)
    images = b.symbol(2)  # All maps have as many.

    def build(item: Any) -> Any:
        if not isinstance(item, _Port):
            return [*map(build, item)] if isinstance(item, tuple) else item
        dtype, shape, channels_last = item
        dims: list[Dim] = [b.symbol(2) if it is None else it for it in shape]
        if len(shape) == 4 and shape[0] is None:
            dims[0] = images
        return b.input(dtype, dims, channels_last)

    try:
        maps, *rest = build(described)
        b.result = (maps[0] if isinstance(maps, list) else maps).dtype
        b.graph.output("result", RULES[f"detfuse.{name}"](b, maps, *rest).id)
    except Unsupported as reason:
        raise InvalidError(f"{name}: {reason}") from None
    return Options().compile(b.graph, device, kept=())


def _run(name: str, *args: Any, fixed: Sequence[Tensor | None] = ()) -> Tensor:
    """A plan fixes its tensors' channels and columns, and all extents of those in `fixed`."""
    tensors: list[Tensor] = []

    def describe(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return tuple(map(describe, item)) if isinstance(item, list | tuple) else item
        tensors.append(item)
        whole = any(item is it for it in fixed)
        shape = tuple(it if whole or axis == 1 else None for axis, it in enumerate(item.shape))
        return _Port(item.dtype, shape, not whole and Meta.of(item).order == CHANNELS_LAST)

    described = describe(args)
    device = tensors[0].device
    return _compile(name, device, described)._run(Torch(device), tensors)[0]


@torch.library.custom_op("detfuse::roi_align", mutates_args=())
def roi_align(
    input: Tensor,
    rois: Tensor,
    scale: float,
    height: int,
    width: int,
    ratio: int,
    aligned: bool,
    mode: str,
) -> Tensor:
    return _run("roi_align", input, rois, scale, height, width, ratio, aligned, mode)


@roi_align.register_fake
def _(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Tensor:
    return input.new_empty((rois.shape[0], input.shape[1], height, width))


@torch.library.custom_op("detfuse::ps_roi_align", mutates_args=())
def ps_roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int
) -> Tensor:
    return _run("ps_roi_align", input, rois, scale, height, width, ratio)


@ps_roi_align.register_fake
def _(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> Tensor:
    return input.new_empty((rois.shape[0], input.shape[1] // (height * width), height, width))


@torch.library.custom_op("detfuse::multiscale_roi_align", mutates_args=())
def multiscale_roi_align(
    maps: list[Tensor],
    rois: Tensor,
    scales: list[float],
    size: list[int],
    ratio: int,
    level_range: list[int],
    canonical_size: float,
    canonical_level: int,
) -> Tensor:
    rule = level_range, canonical_size, canonical_level
    return _run("multiscale_roi_align", maps, rois, scales, size, ratio, *rule)


@multiscale_roi_align.register_fake
def _(maps: list[Tensor], rois: Tensor, scales: list[float], size: list[int], *rest: Any) -> Tensor:
    return maps[0].new_empty((rois.shape[0], maps[0].shape[1], *size))


@torch.library.custom_op("detfuse::deform_conv2d", mutates_args=())
def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    window: list[int],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """`window` has the strides, the padding and the dilations."""
    args = input, weight, offset, mask, bias, window, groups, offset_groups
    return _run("deform_conv2d", *args, fixed=[weight, bias])


@deform_conv2d.register_fake
def _(input: Tensor, weight: Tensor, offset: Tensor, *rest: Any) -> Tensor:
    return input.new_empty((input.shape[0], weight.shape[0], *offset.shape[2:]))
