"""Equivalents of other frameworks' extension ops. They go by name, so nothing is imported."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import custom_ops, ops
from .capture.equivalents import register_equivalent
from .capture.finite import assume_finite
from .capture.nncf import quantize_range
from .rules.table import pair

Pair = int | Sequence[int]

MMCV_NMS = "mmcv._ext.nms"
TIES = 1e-2  # NNCF's own three forms of a quantiser round a few values to different levels.


@register_equivalent("mmcv.ops.roi_align.RoIAlignFunction")
def _roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    size = pair(output_size)
    return custom_ops.roi_align(
        input, rois, spatial_scale, *size, sampling_ratio, aligned, pool_mode
    )


register_equivalent("mmcv.ops.roi_align_rotated.RoIAlignRotatedFunction")(ops.roi_align_rotated)


@register_equivalent("detectron2.layers.roi_align_rotated._ROIAlignRotated")
def _roi_align_in_degrees(
    input: Tensor, rois: Tensor, output_size: Pair, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    sampling = sampling_ratio, True, math.pi / 180
    return custom_ops.roi_align_rotated(input, rois, spatial_scale, *pair(output_size), *sampling)


@register_equivalent("mmcv.ops.roi_pool.RoIPoolFunction")
def _roi_pool(input: Tensor, rois: Tensor, output_size: Pair, spatial_scale: float = 1.0) -> Tensor:
    return custom_ops.roi_pool(input, rois, spatial_scale, *pair(output_size), "mmcv")


@register_equivalent("mmcv.ops.modulated_deform_conv.ModulatedDeformConv2dFunction")
@register_equivalent("detectron2.layers.deform_conv._ModulatedDeformConv")
def _modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    operands = input, weight, offset, mask, bias
    typed = [it if it is None else it.type_as(offset) for it in operands]
    window = pair(stride) + pair(padding) + pair(dilation)
    return custom_ops.deform_conv2d(*typed, window, groups, offset_groups)


@register_equivalent("mmcv.ops.deform_conv.DeformConv2dFunction")
@register_equivalent("detectron2.layers.deform_conv._DeformConv")
def _deform_conv(input: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    """Those after the first five only say how the library goes about it."""
    return _modulated_deform_conv(input, offset, None, weight, None, *settings[:5])


@register_equivalent(MMCV_NMS)
def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Any:
    if offset != 0 or not 0 <= iou_threshold <= 1:
        return NotImplemented
    order = scores.sort(descending=True)[1]
    return order[custom_ops.nms_in_order(boxes[order], iou_threshold)]


@register_equivalent(
    "mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor.SingleRoIExtractor.forward"
)
def _extract(
    self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
) -> Tensor:
    """For a level with no box, mmdet adds 0 times the sum of its map and of its own weights."""
    rois = rois.type_as(feats[0])
    if len(feats) == 1:
        return self.roi_layers[0](feats[0], rois)
    for tensor in (*feats, *self.parameters()):
        assume_finite(tensor)
    pooled = feats[0].new_zeros(rois.size(0), self.out_channels, *self.roi_layers[0].output_size)
    levels = self.map_roi_levels(rois, len(feats))
    rois = rois if roi_scale_factor is None else self.roi_rescale(rois, roi_scale_factor)
    for level, feat in enumerate(feats):
        rows = (levels == level).nonzero().squeeze(1)
        pooled[rows] = self.roi_layers[level](feat, rois[rows])
    return pooled


@register_equivalent(
    "nncf.torch.quantization.quantize_functions.QuantizeAsymmetric", tolerance=TIES
)
def _quantize(x: Tensor, low: Tensor, extent: Tensor, least: int, most: int, levels: int) -> Tensor:
    return quantize_range(x, low.type_as(x), extent.type_as(x), levels)


@register_equivalent("nncf.torch.quantization.quantize_functions.QuantizeSymmetric", tolerance=TIES)
def _quantize_symmetric(x: Tensor, scale: Tensor, least: int, most: int, levels: int) -> Tensor:
    low = (high := scale.type_as(x)) * (least / most)
    return quantize_range(x, low, high - low, levels)
