"""What follows a detector's heads: selecting rows, and pasting masks."""

from collections.abc import Sequence

import torch

from ..capture.vision import PASTE_MASKS
from .builder import Builder, Dim, Operand, require
from .table import rule
from .views import pad


@rule("detfuse.torch.capture.selections.positions", heavy=True)
def positions(b: Builder, mask: Operand) -> list[Operand]:
    found = b.op("nonzero", mask, count=b.new_count())
    return [b.reshape(found, found.shape[:1])]


@rule("detfuse.nms_in_order", heavy=True)
def nms_in_order(b: Builder, boxes: Operand, iou: float) -> Operand:
    require(boxes.rank == 2 and boxes.dtype == torch.float32, "its boxes are no list in fp32")
    b.fix(boxes.shape[1])
    rows = b.reshape(boxes, [1, *boxes.shape])
    scores = b.op("expand", b.number(1.0), shape=[1, 1, boxes.shape[0]])  # Ties go to the first.
    limits = b.number(iou), b.number(0.0)
    found = b.op("nms", rows, scores, *limits, count=b.new_count(), boxes="ordered")
    return b.reshape(b.slice(found, 1, 2, 1), found.shape[:1])


def _grown(b: Builder, boxes: Operand, scale: float) -> Operand:
    """About their centres. They are then truncated, so each step must round as PyTorch's does."""

    def step(op: str, x: Operand, y: Operand | float) -> Operand:
        y = y if isinstance(y, Operand) else b.number(y)
        return b.cast(b.op(op, x, y, dtype=torch.float32), boxes.dtype)

    corners = b.reshape(boxes, [boxes.shape[0], 2, 2])
    low, high = (b.slice(corners, 1, i, 1) for i in (0, 1))
    half = step("mul", step("mul", step("sub", high, low), 0.5), scale)
    signs = b.constant(torch.tensor([[-1], [1]], dtype=torch.float32, device="cpu"))
    centre = step("mul", step("add", high, low), 0.5)
    return b.reshape(step("add", centre, step("mul", half, signs)), boxes.shape)


@rule(PASTE_MASKS, heavy=True)
def paste_masks(
    b: Builder, masks: Operand, boxes: Operand, img_shape: Sequence[Dim], padding: Dim
) -> Operand:
    require((masks.rank, boxes.rank) == (4, 2), "it takes no list of masks and boxes")
    require(boxes.dtype.is_floating_point, "its boxes are integers")
    require(type(padding) is int and padding >= 0, "its padding varies or cuts")
    b.fix(*masks.shape[1:], boxes.shape[1])
    b.equate(boxes.shape[0], masks.shape[0], in_list=True)
    b.same([masks.shape[0], 1, 4], [boxes.shape[0], masks.shape[1], boxes.shape[1]])
    count, _, rows, columns = map(b.resolve, masks.shape)
    b.at_least(1, rows, columns, *img_shape)
    padded = pad(b, b.reshape(masks, [count, rows, columns]), [padding] * 4)
    scale = b.example(columns + 2 * padding) / b.example(columns)
    pixels = b.cast(_grown(b, b.reshape(boxes, [count, 4]), scale), torch.int64)
    images = b.op("paste_masks", padded, pixels, shape=img_shape)
    return b.reshape(images, [count, 1, *img_shape])
