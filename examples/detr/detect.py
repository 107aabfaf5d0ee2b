"""Draws the objects that DETR finds in a photograph: `detect.py FOLDER PHOTO DRAWN`.

FOLDER is what export.py wrote. This needs only detfuse and Pillow. The whole detector, from 8-bit
pixels to boxes, is one plan.
"""

import argparse
from pathlib import Path

import numpy as np
import photos

import detfuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("drawn", type=Path)
    parser.add_argument(
        "--threshold", type=float, default=photos.THRESHOLD, help="the least score to draw"
    )
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    names = (args.folder / "labels.txt").read_text().splitlines()
    photo = photos.read(args.photo)

    # As in DETR's training, the short side becomes 800 unless the long one would pass 1333.
    size = "1333x800" if photo.width >= photo.height else "800x1333"
    pixels = f"letterbox={size},multiple=1,imagenet"
    model = detfuse.compile(args.folder / "detr.onnx", device=args.device, pixels=pixels)
    for line in photos.draw(photo, names, list(model(np.asarray(photo)[None])), args.threshold):
        print(line)
    photo.save(args.drawn)


if __name__ == "__main__":
    main()
