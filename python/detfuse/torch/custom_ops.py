"""detfuse's kernels as PyTorch operators, under `torch.ops.detfuse`."""

import functools
import inspect
from collections.abc import Callable, Sequence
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
    b.new_count = lambda: b.symbol(2)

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


def _run(name: str, *args: Any, fixed: Sequence[Tensor | None]) -> Tensor:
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


def _operator(shape_function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It has that function's name and parameters, and runs the rule of that name."""
    name, parameters = shape_function.__name__, inspect.signature(shape_function).parameters
    weights = [i for i, it in enumerate(parameters) if it in ("weight", "bias")]
    operator = torch.library.custom_op(
        f"detfuse::{name}",
        lambda *args: _run(name, *args, fixed=[args[i] for i in weights]),
        mutates_args=(),
        schema=torch.library.infer_schema(shape_function, mutates_args=()),
    )
    operator.register_fake(shape_function)
    return operator


@_operator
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
    return input.new_empty((rois.shape[0], input.shape[1], height, width))


@_operator
def ps_roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int
) -> Tensor:
    return input.new_empty((rois.shape[0], input.shape[1] // (height * width), height, width))


@_operator
def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    scale: float,
    height: int,
    width: int,
    ratio: int,
    aligned: bool,
    angle_scale: float,
) -> Tensor:
    """A row of `rois` is an image, a centre, a width, a height and an angle.

    `angle_scale` is the radians, anticlockwise, in one unit of that angle.
    """
    return input.new_empty((rois.shape[0], input.shape[1], height, width))


@_operator
def roi_pool(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, convention: str
) -> Tensor:
    """`convention` is "torchvision" or "mmcv"."""
    return input.new_empty((rois.shape[0], input.shape[1], height, width))


@_operator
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
    return maps[0].new_empty((rois.shape[0], maps[0].shape[1], *size))


@_operator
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
    return input.new_empty((input.shape[0], weight.shape[0], *offset.shape[2:]))


@_operator
def nms_in_order(boxes: Tensor, iou: float) -> Tensor:
    """The indices of the boxes that no earlier one suppresses."""
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
