"""Pyramid poolers on boxes that are inside out, flat or not finite."""

import pytest
import torch
import torchvision
from cascade import Boxes, Pooler
from torch_harness import Function, assert_close, placed

from detfuse.torch import explain, ops, optimize

USUAL = torch.tensor([[0, 0, 50, 50.0], [9, 9, 200, 150], [0, 0, 250, 250], [0, 0, 500, 500]])
NEGATIVE = torch.tensor([[100, 20, 40, 90], [10, 250, 240, 5], [torch.nan, 5, 50, 60]])
ODD = torch.cat([NEGATIVE, torch.tensor([[150, 160, 10, 20.0], [30, 40, 30, 10], [9, 9, 9, 9]])])


def pyramid():
    return [torch.rand(1, 4, 64 >> i, 64 >> i) + 1 for i in range(4)]


@pytest.mark.parametrize("ratio", [0, 2])
def test_torchvisions_pooler(ratio):
    maps = dict(zip("0123", pyramid(), strict=True))
    theirs, ours = (it.MultiScaleRoIAlign(list(maps), 3, ratio) for it in (torchvision.ops, ops))
    wanted = placed(theirs(maps, [ODD], [(256, 256)]))
    assert not wanted[: len(NEGATIVE)].any() and wanted[len(NEGATIVE) :].all()
    for pooler in optimize(theirs.eval()), ours:
        pooler(*placed((maps, [USUAL])), [(256, 256)])
        assert_close(pooler(*placed((maps, [ODD])), [(256, 256)]), wanted)


def test_detectron2s_pooler():
    maps, pooler = pyramid(), Pooler(3).eval()
    fast = optimize(pooler)
    fast(placed(maps), [Boxes(placed(USUAL))])
    assert_close(fast(placed(maps), [Boxes(placed(ODD))]), placed(pooler(maps, [Boxes(ODD)])))
    assert explain(fast).compiled[""][0].count("roi_align: ") == 1


@pytest.mark.parametrize("clamps_last", [False, True])
def test_a_pooler_that_overwrites_its_input(clamps_last):
    """NaN becomes the least integer, which a later clamp raises to the first level."""

    def pool(base, rois, *maps):
        sides = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        levels = torch.floor(torch.log2(sides / 56 + 1e-6))
        levels = levels.long().clamp(0, 3) if clamps_last else levels.clamp(0, 3).long()
        out = base * 2
        for i, x in enumerate(maps):
            rows = levels == i
            out[rows] = torchvision.ops.roi_align(x, rois[rows], 2, 0.25 / 2**i, 2)
        return out

    boxes = torch.cat([USUAL, ODD[ODD.isfinite().all(1)]])
    args = torch.rand(len(boxes), 4, 2, 2), torch.nn.functional.pad(boxes, (1, 0)), *pyramid()
    fast = optimize(Function(pool))
    fast(*placed(args))
    assert_close(fast(*placed(args)), placed(pool(*args)))
    assert explain(fast).compiled[""][0].count("roi_align: ") == 1
