"""Drop-in replacements for the RoI and deformable ops of torchvision, mmcv and detectron2.

They have no backward pass of their own. A call that needs gradients, or is in float64, goes to
torchvision if that has the op.
"""

import importlib
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._reports import InvalidError
from . import custom_ops
from .dispatch import needs_gradients

__all__ = [
    "MultiScaleRoIAlign",
    "ROIAlign",
    "RoIAlign",
    "deform_conv2d",
    "ps_roi_align",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
]

Boxes = Tensor | Sequence[Tensor]
Pair = int | Sequence[int]


def _pair(value: Pair) -> list[int]:
    return [value, value] if isinstance(value, int) else list(value)


def _rois(boxes: Boxes) -> Tensor:
    """Kx5: each box after the index of its image."""
    lists, width = ([boxes], 5) if isinstance(boxes, Tensor) else (boxes, 4)
    if not lists or any(it.dim() != 2 or it.shape[1] != width for it in lists):
        raise InvalidError("boxes must be a Kx5 tensor, or a list of an Lx4 tensor for each image")
    if isinstance(boxes, Tensor):
        return boxes
    images = [torch.full_like(it[:, :1], i) for i, it in enumerate(boxes)]
    return torch.cat([torch.cat(images), torch.cat(list(boxes))], 1)


def _stand_in(*tensors: Tensor | None) -> Any:
    """torchvision's ops, if this call is beyond detfuse's."""
    given = [tensor for tensor in tensors if tensor is not None]
    if not needs_gradients(given) and all(it.dtype != torch.float64 for it in given):
        return None
    if not torch.compiler.is_compiling():
        warnings.warn("detfuse: torchvision runs ops that need gradients or float64", stacklevel=1)
    return importlib.import_module("torchvision.ops")


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """As `torchvision.ops.roi_align`."""
    return _pool(input, boxes, output_size, spatial_scale, sampling_ratio, aligned, "avg")


def _pool(
    input: Tensor, boxes: Boxes, size: Pair, scale: float, ratio: int, aligned: bool, mode: str
) -> Tensor:
    rois = _rois(boxes)
    if mode == "avg" and (theirs := _stand_in(input, rois)):
        return theirs.roi_align(input, rois, size, scale, ratio, aligned)
    return custom_ops.roi_align(input, rois, scale, *_pair(size), ratio, aligned, mode)


def ps_roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """As `torchvision.ops.ps_roi_align`."""
    rois = _rois(boxes)
    if theirs := _stand_in(input, rois):
        return theirs.ps_roi_align(input, rois, output_size, spatial_scale, sampling_ratio)
    return custom_ops.ps_roi_align(input, rois, spatial_scale, *_pair(output_size), sampling_ratio)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """As `mmcv.ops.roi_align_rotated`: `rois` is Kx6, with angles in radians."""
    sampling = sampling_ratio, aligned, -1.0 if clockwise else 1.0
    return custom_ops.roi_align_rotated(input, rois, spatial_scale, *_pair(output_size), *sampling)


def roi_pool(input: Tensor, boxes: Boxes, output_size: Pair, spatial_scale: float = 1.0) -> Tensor:
    """As `torchvision.ops.roi_pool`."""
    rois = _rois(boxes)
    if theirs := _stand_in(input, rois):
        return theirs.roi_pool(input, rois, output_size, spatial_scale)
    return custom_ops.roi_pool(input, rois, spatial_scale, *_pair(output_size), "torchvision")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """As `torchvision.ops.deform_conv2d`."""
    if theirs := _stand_in(input, offset, weight, bias, mask):
        return theirs.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    window = _pair(stride) + _pair(padding) + _pair(dilation)
    groups = input.shape[1] // weight.shape[1]
    offset_groups = offset.shape[1] // (2 * weight.shape[2] * weight.shape[3])
    return custom_ops.deform_conv2d(
        input, weight, offset, mask, bias, window, groups, offset_groups
    )


class RoIAlign(nn.Module):
    """As mmcv's `RoIAlign`. `use_torchvision` has no effect."""

    def __init__(
        self,
        output_size: Pair,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
    ) -> None:
        super().__init__()
        if pool_mode not in ("avg", "max"):
            raise InvalidError(f"pool_mode is {pool_mode!r}, but must be 'avg' or 'max'")
        self.output_size, self.spatial_scale = tuple(_pair(output_size)), float(spatial_scale)
        self.sampling_ratio, self.pool_mode, self.aligned = int(sampling_ratio), pool_mode, aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        sampling = self.spatial_scale, self.sampling_ratio, self.aligned, self.pool_mode
        return _pool(input, rois, self.output_size, *sampling)

    def extra_repr(self) -> str:
        names = "output_size", "spatial_scale", "sampling_ratio", "pool_mode", "aligned"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class ROIAlign(RoIAlign):
    """As detectron2's `ROIAlign`."""

    def __init__(
        self, output_size: Pair, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, "avg", aligned)


class MultiScaleRoIAlign(nn.Module):
    """As torchvision's, in one kernel. Its first call likewise fixes the scales."""

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: Pair,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        self.featmap_names, self.output_size = featmap_names, tuple(_pair(output_size))
        self.sampling_ratio = sampling_ratio
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.scales: list[float] | None = None

    def forward(
        self,
        x: Mapping[str, Tensor],
        boxes: Sequence[Tensor],
        image_shapes: Sequence[tuple[int, int]],
    ) -> Tensor:
        maps, rois = [it for name, it in x.items() if name in self.featmap_names], _rois(boxes)
        if not maps or (self.scales is None and not image_shapes):
            raise InvalidError(f"it needs an image's shape, and a map among {self.featmap_names}")
        if self.scales is None:
            # Only the heights count, however oblong the image.
            height = max(shape[0] for shape in image_shapes)
            self.scales = [2.0 ** round(math.log2(it.shape[2] / height)) for it in maps]
        if len(maps) == 1:
            return roi_align(maps[0], rois, self.output_size, self.scales[0], self.sampling_ratio)
        levels = [-round(math.log2(scale)) for scale in (self.scales[0], self.scales[-1])]
        canon = self.canonical_scale, self.canonical_level
        size, ratio = list(self.output_size), self.sampling_ratio
        if theirs := _stand_in(*maps, rois):
            pooler = theirs.MultiScaleRoIAlign(self.featmap_names, size, ratio)
            pooler.scales = self.scales
            pooler.map_levels = theirs.poolers.LevelMapper(*levels, *canon)
            return pooler(x, boxes, image_shapes)
        return custom_ops.multiscale_roi_align(maps, rois, self.scales, size, ratio, levels, *canon)

    def extra_repr(self) -> str:
        names = "featmap_names", "output_size", "sampling_ratio"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
