import framework_models as models
import pytest
import torch
from detectors import picture, unmatched
from mmcv import ops
from torch_harness import Function, assert_close, conv

from detfuse.torch import explain, optimize

pytestmark = pytest.mark.filterwarnings("error:detfuse")
FEW = {"model.test_cfg.rpn.max_per_img": 60, "model.test_cfg.rcnn.max_per_img": 20}


def boxes(count, side=60):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + torch.rand(count, 2) ** 2 * side], 1)


def rois(count, side=60):
    return torch.cat([torch.randint(2, (count, 1)).float(), boxes(count, side)], 1)


def with_offsets(layer):
    layer.conv_offset.weight.data.normal_(0, 0.2)
    return layer


@pytest.mark.parametrize("simulate", [None, "sm_80"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_offsets(ops.DeformConv2dPack(8, 8, 3, padding=1)),
        lambda: with_offsets(ops.DeformConv2dPack(8, 4, (3, 1), (2, 1), (2, 0), 2, 2, 4)),
        lambda: with_offsets(ops.ModulatedDeformConv2dPack(8, 8, 3, padding=1)),
        lambda: with_offsets(ops.ModulatedDeformConv2dPack(8, 4, 3, 2, 2, 2, 2, 2, bias=False)),
    ],
)
def test_a_deformable_conv_is_compiled_with_the_layers_around_it(make, simulate):
    model = Function(lambda a, b, x: b(a(x)).relu(), conv(), make())
    fast = optimize(model, simulate=simulate)
    for side in (9, 14):
        assert_close(fast(x := torch.randn(2, 8, side, side + 2)), model(x))
    assert len(explain(fast).compiled[""]) == 1 and explain(fast).share == 1


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio, aligned", [(0, True), (2, False)])
def test_roi_align_is_compiled(mode, ratio, aligned):
    fast = optimize(model := ops.RoIAlign((3, 5), 0.25, ratio, mode, aligned).eval())
    for count in (30, 0, 1):
        args = torch.randn(2, 8, 20, 24), rois(count)
        assert_close(fast(*args), model(*args))
    assert len(explain(fast).compiled[""]) == 1 and not explain(fast).left


@pytest.mark.parametrize("clockwise", [False, True])
def test_rotated_roi_align_is_compiled(clockwise):
    fast = optimize(model := ops.RoIAlignRotated(3, 0.25, 2, clockwise=clockwise).eval())
    args = torch.randn(2, 8, 20, 24), torch.cat([rois(30), torch.randn(30, 1)], 1)
    assert_close(fast(*args), model(*args))
    assert not explain(fast).left


@pytest.mark.parametrize("options", [{}, {"score_threshold": 0.3, "max_num": 50}, {"offset": 1}])
@pytest.mark.parametrize("traced", [False, True])
def test_nms_keeps_the_very_boxes_that_mmcv_keeps(options, traced):
    def call(boxes, scores):
        return ops.nms(boxes, scores, 0.5, **options) if traced or scores.sum() >= 0 else None

    fast = optimize(model := Function(call))
    for count in (3000, 2000, 5, 0):
        args = boxes(count).round(), torch.rand(count).round(decimals=2)
        args[0][: count // 100, 0] = torch.nan
        with (
            pytest.warns(match="detfuse")
            if "offset" in options and count == 3000
            else torch.no_grad()
        ):
            assert_close(fast(*args), model(*args), 0)
    assert bool(explain(fast).compiled) == ("offset" not in options)


def test_the_pooler_is_one_kernel_and_gives_nan_where_mmdet_does():
    model = models.mmdet(models.MMDET["mask_rcnn"], **FEW).roi_head.bbox_roi_extractor
    fast = optimize(model)
    maps = [torch.randn(2, 256, 160 // it, 160 // it) for it in (1, 2, 4, 8)]
    for given in (rois(3, 40), rois(200, 600), rois(0)):
        assert_close(fast(maps, given), model(maps, given))
    assert len(explain(fast).compiled[""]) == 1 and "1 kernel for the CPU" in explain(fast)
    maps[3][0, 0, 0, 0] = torch.inf
    assert_close(fast(maps, given := rois(3, 40)), model(maps, given))
    assert model(maps, given).isnan().all()


@pytest.mark.parametrize("name", models.MMDET)
def test_a_detector_is_compiled(name):
    fast = optimize(model := models.mmdet(models.MMDET[name], **FEW))
    for size in [(224, 320), (288, 192)]:
        got, wanted = (models.mmdet_detections(it, picture(*size, True)) for it in (fast, model))
        assert len(wanted["boxes"]) and unmatched(got, wanted, 1e-3) <= 1
    assert explain(fast).share == 1
