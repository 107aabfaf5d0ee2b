"""Rotated RoIAlign and RoIPool. `tests/frameworks` holds them to mmcv and detectron2."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch_harness import DEVICE, SIMULATED, Function, assert_close, nothing_compiles, placed

from detfuse.torch import custom_ops, explain, ops, optimize


def maps(*shape):
    return torch.randn(shape, device=DEVICE)


def upright(count, side=60):
    """Kx5. Many corners are on halves of a pixel, and some boxes are reversed or off the map."""
    corners = torch.rand(count, 2) * side * 1.3 - 10
    boxes = torch.cat([corners, corners + (side * 2) ** torch.rand(count, 2) - 3], 1)
    boxes[::2] = boxes[::2].round()
    return placed(torch.cat([torch.randint(2, (count, 1)), boxes], 1))


def rotated(count):
    """Kx6, with every sample inside an image of 64x64."""
    low, span = torch.tensor([[0, 26, 26, 1, 1, -7], [2, 12, 12, 28, 28, 14]])
    rois = low + span * torch.rand(count, 6)
    rois[:, 0].floor_()
    return placed(rois)


def by_grid_sample(x, rois, size, scale, ratio):
    """Aligned, anticlockwise, and right only where no sample leaves the map."""
    image, cx, cy, width, height, angle = rois.T[:, :, None, None]
    down, across = (placed((torch.arange(it * ratio) + 0.5) / (it * ratio) - 0.5) for it in size)
    v, u = down[:, None] * height, across * width
    at = torch.stack(
        [cx + u * angle.cos() + v * angle.sin(), cy - u * angle.sin() + v * angle.cos()], -1
    )
    grid = at * scale * 2 / at.new_tensor([x.shape[3], x.shape[2]]) - 1
    return F.avg_pool2d(F.grid_sample(x[image.long().flatten()], grid, align_corners=False), ratio)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("args", [(7, 0.25), ((2, 5), 0.3), (1,)])
def test_roi_pool_is_torchvisions(args, layout):
    ops.roi_pool(maps(2, 18, 5, 5).to(memory_format=layout), upright(2), *args)
    with nothing_compiles():
        for count, x in [
            (200, maps(2, 18, 13, 17)),
            (2, maps(2, 18, 90, 80)),
            (0, maps(2, 18, 4, 4)),
        ]:
            x, rois = x.to(memory_format=layout), upright(count)
            assert torch.equal(
                ops.roi_pool(x, rois, *args), torchvision.ops.roi_pool(x, rois, *args)
            )


def test_roi_pool_takes_lists_and_skips_nan():
    x, boxes = maps(2, 4, 15, 15), [upright(9)[:, 1:], upright(30)[:, 1:]]
    x[:, 0, ::2], x[:, 1], x[:, 2], x[:, 3, ::3] = math.nan, math.nan, -math.inf, math.inf
    assert torch.equal(ops.roi_pool(x, boxes, 3, 0.25), torchvision.ops.roi_pool(x, boxes, 3, 0.25))


def test_mmcvs_roi_pool_does_not_round_its_boxes():
    x, rois = maps(2, 4, 12, 12), placed(torch.tensor([[1, 3, 5, 16, 13.4]]))
    # On the map it runs from 1.5 to 8.5, and from 2.5 to 7.2.
    wanted = torch.stack([x[1:, :, 2:8, 1:5].amax((2, 3)), x[1:, :, 2:8, 5:9].amax((2, 3))], -1)
    assert torch.equal(custom_ops.roi_pool(x, rois, 0.5, 1, 2, "mmcv"), wanted[:, :, None])


@pytest.mark.parametrize("simulate", SIMULATED)
def test_torchvisions_roi_pool_is_compiled_with_its_epilogue(simulate):
    model = Function(lambda pool, x, rois: pool(x, rois).relu(), torchvision.ops.RoIPool(3, 0.25))
    fast = optimize(model, simulate=simulate)
    for count in 20, 7, 0:
        args = maps(2, 8, 13, 17), upright(count)
        assert torch.equal(fast(*args), model(*args))
    (plan,) = explain(fast).compiled[""]
    assert "roi_align: roi_align, relu" in plan and "PyTorch runs" not in explain(fast)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_a_box_with_no_angle_is_upright(aligned, ratio):
    x, rois = maps(2, 18, 13, 17), upright(200)
    rois = rois[(rois[:, 3:] - rois[:, 1:3] > 4).all(1)][1::2] + 0.013  # No tie, no clamped side.
    centres, sizes = (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3]
    turned = torch.cat([rois[:, :1], centres, sizes, torch.zeros_like(rois[:, :1])], 1)
    args = (3, 5), 0.27, ratio, aligned
    assert_close(ops.roi_align_rotated(x, turned, *args), torchvision.ops.roi_align(x, rois, *args))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_rotated_boxes_sample_as_grid_sample_does(layout):
    x, rois = maps(2, 18, 16, 17).to(memory_format=layout), rotated(40)
    wanted = by_grid_sample(x, rois, (3, 7), 0.25, 3)
    assert_close(ops.roi_align_rotated(x, rois, (3, 7), 0.25, 3), wanted)
    assert ops.roi_align_rotated(x, rois[:0], (3, 7), 0.25, 3).shape == (0, 18, 3, 7)
    rois[:, 5] *= -1
    assert_close(ops.roi_align_rotated(x, rois, (3, 7), 0.25, 3, clockwise=True), wanted)
    rois[:, 5] *= -180 / math.pi
    assert_close(custom_ops.roi_align_rotated(x, rois, 0.25, 3, 7, 3, True, math.pi / 180), wanted)


@pytest.mark.parametrize("simulate", SIMULATED)
@pytest.mark.parametrize("pool", [ops.roi_align_rotated, ops.roi_pool])
def test_a_pyramid_is_one_kernel(pool, simulate):
    def pyramid(rois, *levels):
        if pool is ops.roi_pool:
            area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        else:
            area = rois[:, 3] * rois[:, 4]
        chosen = torch.floor(torch.log2(area.sqrt() / 8 + 1e-6)).clamp(min=0, max=1).long()
        out = levels[0].new_zeros(len(rois), 4, 2, 2)
        for i, level in enumerate(levels):
            rows = (chosen == i).nonzero().squeeze(1)
            out[rows] = pool(level, rois[rows], 2, 0.5**i)
        return out

    fast = optimize(model := Function(pyramid), simulate=simulate)
    for count in 30, 20, 0:
        rois = upright(count) if pool is ops.roi_pool else rotated(count)
        args = rois, maps(2, 4, 60, 60), maps(2, 4, 30, 30)
        assert_close(fast(*args), model(*args))
    assert explain(fast).compiled[""][0].count("roi_align: ") == 1
    assert "PyTorch runs" not in explain(fast)


@pytest.mark.filterwarnings("ignore:detfuse")
def test_roi_pools_gradients_are_torchvisions():
    x, rois = maps(2, 3, 15, 15).requires_grad_(), upright(5)
    with torch.enable_grad():
        sums = [it.roi_pool(x, rois, 2, 0.25).sum() for it in (ops, torchvision.ops)]
    assert_close(*(torch.autograd.grad(it, x) for it in sums))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Kx6"):
        ops.roi_align_rotated(maps(2, 4, 5, 5), upright(2), 3, 1.0)
    with pytest.raises(ValueError, match="convention is 'caffe'"):
        custom_ops.roi_pool(maps(2, 4, 5, 5), upright(2), 1.0, 3, 3, "caffe")
