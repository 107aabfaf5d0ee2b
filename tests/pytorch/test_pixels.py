"""`pixels` against the frameworks' own steps, with PyTorch's bilinear scaling."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import detfuse

MODEL = b"graph @g(%image: f32[n,3,h,w]) { %y = copy(%image)  return %y }"
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
SIZES = [(48, 64), (64, 48), (1, 1), (300, 2), (1, 200), (37, 53), (25, 128), (27, 128), (90, 161)]


def scaled(x: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    return functional.interpolate(x, size, mode="bilinear", align_corners=False)


def fitted(frame: tuple[int, ...], box: tuple[int, int], whole=round) -> tuple[int, ...]:
    ratio = min(box[0] / frame[0], box[1] / frame[1])
    return tuple(max(whole(side * ratio), 1) for side in frame)


def letterbox(x: torch.Tensor, box=(48, 64), stride=0) -> torch.Tensor:
    x = scaled(x, fitted(x.shape[2:], box))
    spare = [
        (room - side) % (stride or 1 << 30) / 2 for room, side in zip(box, x.shape[2:], strict=True)
    ]
    margins = [round(half + nudge) for half in reversed(spare) for nudge in (-0.1, 0.1)]
    return functional.pad(x, margins, value=114)


def corner(x: torch.Tensor, height: int, width: int, value: float) -> torch.Tensor:
    return functional.pad(x, [0, width - x.shape[3], 0, height - x.shape[2]], value=value)


STEPS = {
    "": lambda x: x / 255,
    "letterbox=64x48,bgr": lambda x: letterbox(x).flip(1) / 255,
    "letterbox=64,multiple=8": lambda x: letterbox(x, (64, 64), 8) / 255,
    "letterbox=64x48,multiple=1": lambda x: scaled(x, fitted(x.shape[2:], (48, 64))) / 255,
    "yolox,letterbox=52,bgr": lambda x: corner(
        scaled(x, fitted(x.shape[2:], (52, 52), int)), 52, 52, 114
    ),
    "resize=40x24,imagenet": lambda x: (scaled(x, (24, 40)) / 255 - MEAN) / STD,
    "multiple=16,corner,pad=0,range=2,mean=1": lambda x: corner(
        x, *(-(-side // 16) * 16 for side in x.shape[2:]), 0
    )
    / 127.5
    - 1,
}


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("words", STEPS)
def test_one_compilation_takes_frames_of_every_size(words, device):
    model = detfuse.compile(MODEL, device=device, pixels=words)
    for size in SIZES if device == "cpu" else SIZES[2:7:2]:
        frames = torch.randint(256, (2, *size, 3), dtype=torch.uint8)
        expected = STEPS[words](frames.permute(0, 3, 1, 2).float())
        slack = 1e-4 * expected.abs().max().item()
        np.testing.assert_allclose(model(frames.numpy()), expected, rtol=0, atol=slack, strict=True)


@pytest.mark.parametrize("words, whole", [("letterbox=52", round), ("letterbox=52,truncate", int)])
def test_sizes_have_the_rounding_errors_of_pythons_floats(words, whole):
    model = detfuse.compile(MODEL, device="cpu", pixels=f"{words},placement")
    sizes = [(height, width) for width in (90, 104, 165, 720, 1040) for height in range(1, 200)]
    assert fitted((1, 720), (52, 52), int)[1] == 51
    for size in sizes + [size[::-1] for size in sizes]:
        height, width = fitted(size, (52, 52), whole)
        _, placement = model(np.broadcast_to(np.uint8(0), (1, *size, 3)))
        assert placement.tolist() == [(52 - width) // 2, (52 - height) // 2, width, height], size


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_frames_may_be_views(device):
    model = detfuse.compile(MODEL, device=device, pixels="letterbox=24x16")
    rgba = torch.randint(256, (1, 30, 41, 4), dtype=torch.uint8).numpy()
    for view in (rgba[..., :3], rgba[:, 3:20, 5:32, 2::-1], rgba[:, ::-1, ::2, 1:]):
        np.testing.assert_array_equal(model(view), model(view.copy()))
