"""Pooling of boxes."""

from collections.abc import Sequence
from typing import Any

from .builder import Builder, Operand, require
from .table import pair, rule


def _pool_boxes(
    b: Builder, maps: Sequence[Operand], rois: Operand, ratio: int, **rest: Any
) -> Operand:
    columns = 6 if rest.get("rotated") else 5
    require(
        rois.rank == 2 and b.example(rois.shape[1]) == columns, f"its boxes are not Kx{columns}"
    )
    b.fix(rois.shape[1], *(it.shape[1] for it in maps))
    for other in maps[1:]:
        b.equate(other.shape[0], maps[0].shape[0])
    batch = b.reshape(b.slice(rois, 1, 0, 1), rois.shape[:1])
    boxes = b.slice(rois, 1, 1, columns - 1)
    return b.op("roi_align", boxes, batch, *maps, ratio=max(ratio, 0), **rest)


@rule("torchvision.roi_align detfuse.roi_align", heavy=True)
def roi_align(
    b: Builder,
    input: Operand,
    rois: Operand,
    scale: float,
    height: int,
    width: int,
    ratio: int,
    aligned: bool,
    mode: str = "avg",
) -> Operand:
    how = {"aligned": bool(aligned), "mode": "max_sample" if mode == "max" else "avg"}
    return _pool_boxes(b, [input], rois, ratio, size=pair([height, width]), scale=scale, **how)


@rule("detfuse.ps_roi_align", heavy=True)
def ps_roi_align(
    b: Builder, input: Operand, rois: Operand, scale: float, height: int, width: int, ratio: int
) -> Operand:
    how = {"aligned": True, "position_sensitive": True}
    return _pool_boxes(b, [input], rois, ratio, size=pair([height, width]), scale=scale, **how)


# Its second result, the channel of each element, is for gradients.
rule("torchvision.ps_roi_align", heavy=True)(lambda b, *args: [ps_roi_align(b, *args), None])


@rule("detfuse.roi_align_rotated", heavy=True)
def roi_align_rotated(
    b: Builder,
    input: Operand,
    rois: Operand,
    scale: float,
    height: int,
    width: int,
    ratio: int,
    aligned: bool,
    angle_scale: float,
) -> Operand:
    how = {"aligned": bool(aligned), "rotated": True, "angle_scale": float(angle_scale)}
    return _pool_boxes(b, [input], rois, ratio, size=pair([height, width]), scale=scale, **how)


@rule("detfuse.roi_pool", heavy=True)
def roi_pool(
    b: Builder,
    input: Operand,
    rois: Operand,
    scale: float,
    height: int,
    width: int,
    convention: str = "torchvision",
) -> Operand:
    require(
        convention in ("torchvision", "mmcv"),
        f"its convention is {convention!r}, but must be 'torchvision' or 'mmcv'",
    )
    size = pair([height, width])
    return _pool_boxes(b, [input], rois, 0, size=size, scale=scale, roi_pool=convention)


# Its second result, the place of each maximum, is for gradients.
rule("torchvision.roi_pool", heavy=True)(lambda b, *args: [roi_pool(b, *args), None])


@rule("detfuse.multiscale_roi_align", heavy=True)
def multiscale_roi_align(
    b: Builder,
    maps: Sequence[Operand],
    rois: Operand,
    scales: Sequence[float],
    size: Sequence[int],
    ratio: int,
    level_range: Sequence[int],
    canonical_size: float,
    canonical_level: int,
) -> Operand:
    levels = {"levels": "torchvision", "level_range": level_range}
    canon = {"canonical_size": canonical_size, "canonical_level": canonical_level}
    return _pool_boxes(b, maps, rois, ratio, size=size, scales=scales, **levels, **canon)
