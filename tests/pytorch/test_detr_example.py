"""examples/detr, from the export to the drawing, on a tiny stand-in with DETR's ports."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from torch import nn

EXAMPLE = Path(__file__).parents[2] / "examples/detr"
NAMES = ["cup", "dining table", "cat"]


class StandIn(nn.Module):
    """Six queries attend to the patches of an image."""

    def __init__(self):
        super().__init__()
        self.patches, self.queries = nn.Conv2d(3, 16, 32, 32), nn.Parameter(torch.randn(6, 16) * 4)
        self.classes, self.boxes = nn.Linear(16, len(NAMES) + 1), nn.Linear(16, 4)

    def forward(self, pixel_values):
        keys = self.patches(pixel_values).flatten(2)
        found = (self.queries @ keys).softmax(-1) @ keys.transpose(1, 2)
        boxes = self.boxes(found).sigmoid() * torch.tensor([0.4, 0.4, 0.5, 0.5])
        return SimpleNamespace(
            logits=self.classes(found) * 4, pred_boxes=boxes + torch.tensor([0.3, 0.3, 0, 0])
        )


def test_it_prints_and_draws_what_pytorch_finds(tmp_path):
    detr = StandIn()
    runpy.run_path(str(EXAMPLE / "export.py"))["export"](detr, NAMES, tmp_path)
    photo = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "in.png")

    image = (photo / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    image = torch.from_numpy(image).float().permute(2, 0, 1)[None]
    found = detr(nn.functional.interpolate(image, (800, 1200), mode="bilinear"))
    scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
    best = scores.argsort(descending=True)
    threshold = scores[best[2:4]].mean().item()

    words = [sys.executable, EXAMPLE / "detect.py", tmp_path, tmp_path / "in.png"]
    words += [tmp_path / "out.png", "--device=cpu", f"--threshold={threshold}"]
    lines = subprocess.check_output(words, text=True).splitlines()
    drawn = Image.open(tmp_path / "out.png")
    for line, i in zip(lines, best[:3], strict=True):
        caption, sides = line.split(" at ")
        name, score = caption.rsplit(" ", 1)
        assert name == NAMES[labels[i]] and abs(float(score) - scores[i]) < 0.006
        left, top, right, bottom = map(int, sides.split(","))
        box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        expected = found.pred_boxes[0, i] * torch.tensor([300, 200, 300, 200])
        np.testing.assert_allclose(box, expected, atol=1.01)
    assert drawn.getpixel((right, bottom)) == (0, 255, 0)
