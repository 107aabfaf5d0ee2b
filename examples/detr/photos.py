"""Reads a photograph, and draws DETR's boxes on it. detect.py and ../demo.py share this."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

THRESHOLD = 0.7


def read(path: Path) -> Image.Image:
    """Upright, and in RGB."""
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        sys.exit(f"Could not read the photograph {path}: {error.strerror or error}.")


def draw(
    photo: Image.Image, names: list[str], found: list[NDArray[Any]], threshold: float = THRESHOLD
) -> list[str]:
    """Draws the boxes that reach the threshold, and describes each in a line, the best first.

    `found` is the model's boxes, scores and labels for a batch of this one photograph.
    """
    boxes, scores, labels = (it[0] for it in found)
    pen, lines = ImageDraw.Draw(photo), []
    unit = max(2, max(photo.size) // 300)
    font = ImageFont.load_default(7 * unit)
    for i in np.argsort(-scores)[: np.count_nonzero(scores >= threshold)]:
        left, top, right, bottom = (round(it) for it in boxes[i] * (photo.size * 2))
        caption = f"{names[labels[i]]} {scores[i]:.2f}"
        lines.append(f"{caption} at {left}, {top}, {right}, {bottom}")
        pen.rectangle((left, top, right, bottom), outline="lime", width=unit)
        corner = (max(left, 0) + 2 * unit, max(top, 0) + unit)
        pen.text(corner, caption, "lime", font, stroke_width=unit, stroke_fill="black")
    return lines
