"""Draws the objects that DETR finds in a photograph: `detect.py FOLDER PHOTO DRAWN`.

FOLDER is what export.py wrote. This needs only detfuse and Pillow. The whole detector, from 8-bit
pixels to boxes, is one plan.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import detfuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("drawn", type=Path)
    parser.add_argument("--threshold", type=float, default=0.7, help="the least score to draw")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    names = (args.folder / "labels.txt").read_text().splitlines()
    photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")

    # As in DETR's training, the short side becomes 800 unless the long one would pass 1333.
    size = "1333x800" if photo.width >= photo.height else "800x1333"
    pixels = f"letterbox={size},multiple=1,imagenet"
    model = detfuse.compile(args.folder / "detr.onnx", device=args.device, pixels=pixels)
    boxes, scores, labels = (result[0] for result in model(np.asarray(photo)[None]))

    pen = ImageDraw.Draw(photo)
    for i in np.argsort(-scores)[: np.count_nonzero(scores >= args.threshold)]:
        left, top, right, bottom = (round(it) for it in boxes[i] * (photo.size * 2))
        caption = f"{names[labels[i]]} {scores[i]:.2f}"
        print(f"{caption} at {left}, {top}, {right}, {bottom}")
        pen.rectangle((left, top, right, bottom), outline="lime", width=2)
        pen.text((left + 4, top + 3), caption, fill="lime", stroke_width=1, stroke_fill="black")
    photo.save(args.drawn)


if __name__ == "__main__":
    main()
