"""Whole models against eager PyTorch."""

import copy
import functools

import cascade
import pytest
import torch
import torchvision
from detectors import calibrate, detector, load_pretrained, picture, unmatched
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat
from torch_harness import DEVICE, FULL, assert_close, compiled, error, nothing_compiles, placed

from detfuse.torch import explain, optimize

SMALL = {
    "min_size": 160,
    "max_size": 256,
    "rpn_post_nms_top_n_test": 60,
    "box_detections_per_img": 12,
}
BOX_PARTS = {"backbone", "rpn.head"} | {
    f"roi_heads.box_{part}" for part in ("roi_pool", "head", "predictor")
}
MASK_PARTS = {f"roi_heads.mask_{part}" for part in ("roi_pool", "head", "predictor")}
MASK_PARTS.add("transform.postprocess")
if DEVICE == "cuda":
    BOX_PARTS.add("roi_heads.postprocess_detections")


def image(height, width):
    return picture(height, width, FULL).to(DEVICE)


def assert_same_detections(got, wanted, least=1):
    for a, b in zip(got, wanted, strict=True):
        assert len(b["boxes"]) >= least and unmatched(a, b, 1e-3) <= len(b["boxes"]) // 25


def stages(model, images, boxes):
    """Features and head outputs, for boxes that neither side chose."""
    batch, _ = model.transform(images)
    maps, heads = model.backbone(batch.tensors), model.roi_heads
    results = [maps, model.rpn.head(list(maps.values()))]
    pooled = heads.box_roi_pool(maps, boxes, batch.image_sizes)
    results += [pooled, heads.box_predictor(heads.box_head(pooled))]
    if heads.has_mask():
        pooled = heads.mask_roi_pool(maps, boxes, batch.image_sizes)
        results += [pooled, heads.mask_predictor(heads.mask_head(pooled))]
    return results


def staged(model):
    """With `stages` as a method, through which an optimized model reaches its compiled parts."""
    model.__class__ = type(type(model).__name__, (type(model),), {"stages": stages})
    return model


def some_boxes(count, side=200):
    corners = torch.rand(count, 2) * side / 2
    sides = 8 * 80 ** torch.rand(count, 1) * torch.empty(count, 2).uniform_(0.7, 1.3)
    return torch.cat([corners, corners + sides], 1).to(DEVICE)


@functools.cache
def mask_rcnn():
    return staged(detector("maskrcnn_resnet50_fpn", FULL, **({} if FULL else SMALL)).to(DEVICE))


def test_mask_rcnn():
    model, images = mask_rcnn(), [image(400, 600)]
    fast = optimize(model)
    got = fast(images)
    report = explain(fast)
    assert set(report.compiled) == BOX_PARTS | MASK_PARTS
    assert all(len(plans) == 1 for plans in report.compiled.values())
    assert report.compiled["roi_heads.box_roi_pool"][0].count("\n  k") == 1
    assert_same_detections(got, model(images), least=10)
    with nothing_compiles():
        images, boxes = [image(500, 333)], [some_boxes(30)]
        assert_same_detections(fast(images), model(images), least=10)
        assert_close(fast.stages(images, boxes), stages(model, images, boxes))
        assert list(fast.state_dict()) == list(model.state_dict())


def test_mask_rcnn_whose_first_image_has_no_detections():
    model, images = mask_rcnn(), [image(400, 600)]
    fast, threshold = optimize(model), model.roi_heads.score_thresh
    fast.roi_heads.score_thresh = 1.0
    (nothing,) = fast(images)
    assert nothing["masks"].shape == (0, 1, 400, 600) and nothing["boxes"].shape == (0, 4)
    fast.roi_heads.score_thresh = threshold
    with nothing_compiles():
        assert_same_detections(fast(images), model(images), least=10)
    assert compiled(fast) == BOX_PARTS | MASK_PARTS


def quantised(model, images, activations):
    """Each conv gets 8-bit weights for each filter, and `activations` on its result."""
    model = copy.deepcopy(model)
    config = quantization.QConfig(activations, quantization.default_fused_per_channel_wt_fake_quant)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Conv2d:
                child.qconfig = config
                setattr(parent, name, nn.Sequential(qat.Conv2d.from_float(child), activations()))
    model.to(DEVICE).eval()(images)
    return model.apply(quantization.disable_observer)


def test_mask_rcnn_with_quantised_weights():
    images, boxes = [image(400, 600)], [some_boxes(30)]
    model = quantised(mask_rcnn(), images, nn.Identity)
    fast = optimize(model)
    assert_same_detections(fast(images), model(images))
    assert_close(fast.stages(images, boxes), stages(model, images, boxes))
    assert compiled(fast) == BOX_PARTS | MASK_PARTS


def test_mask_rcnn_with_quantised_activations():
    """A sum that rounds the other way moves a result by a step, and the layers after it follow.

    So each conv is held to one step, and the whole to PyTorch's distance from itself in another
    layout.
    """
    images, boxes = [image(400, 600)], [some_boxes(30)]
    eight_bits = quantization.FakeQuantize.with_args(quant_min=0, quant_max=255)
    model = quantised(mask_rcnn(), images, eight_bits)
    fast = optimize(model)
    fast(images)
    assert compiled(fast) == BOX_PARTS | MASK_PARTS
    for path, module in model.named_modules():
        assert path not in BOX_PARTS | MASK_PARTS or "PyTorch runs" not in explain(module), path
    wanted = stages(model, images, boxes)
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    drift, own = (
        error(fast.stages(images, boxes), wanted),
        error(stages(other, images, boxes), wanted),
    )
    print(f"detfuse is {drift:.1e} from PyTorch, which is {own:.1e} from itself")
    assert drift <= max(2 * own, 0.15)

    seen = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Sequential) and isinstance(layer[0], qat.Conv2d):
            layer.register_forward_hook(
                lambda layer, args, y, path=path: seen.update({path: (args[0].clone(), y.clone())})
            )
    model(images)
    for path, (x, y) in list(seen.items())[:: 1 if FULL else 6]:
        layer = model.get_submodule(path)
        layer._forward_hooks.clear()
        alone = optimize(layer)
        steps = (alone(x) - y).abs() / layer[1].scale
        assert compiled(alone) == {""} and steps.max() < 1.01 and steps.mean() < 1e-3, path


def test_the_mobilenet_detector_at_several_sizes():
    model = staged(detector("fasterrcnn_mobilenet_v3_large_320_fpn", FULL).to(DEVICE))
    fast = optimize(model)
    fast([image(480, 640)])
    assert compiled(fast) == BOX_PARTS
    with nothing_compiles():
        for size in [(480, 640), (333, 500), (640, 427), (90, 1200), (700, 40)]:
            images, boxes = [image(*size)], [some_boxes(20)]
            assert_same_detections(fast(images), model(images), least=0 if min(size) < 100 else 10)
            assert_close(fast.stages(images, boxes), stages(model, images, boxes))
    images = [image(200, 300), image(320, 240), image(64, 64)]
    assert_same_detections(fast(images), model(images))


@pytest.mark.parametrize("name", ["retinanet_resnet50_fpn_v2", "ssdlite320_mobilenet_v3_large"])
def test_one_stage_detectors(name):
    sizes = {"min_size": 128, "max_size": 192} if "retina" in name and not FULL else {}
    model = detector(name, FULL, **sizes).to(DEVICE)
    fast = optimize(model)
    fast([image(480, 640)])
    assert compiled(fast) == {"backbone", "head"}
    with nothing_compiles():
        images = [image(300, 200), image(100, 250)]
        assert_same_detections(fast(images), model(images))


def test_a_deformable_cascade_with_a_semantic_head():
    model = cascade.Panoptic() if FULL else cascade.Panoptic((1, 2, 1, 2), 16, 32, 64, 10)

    def inputs(height, width, *counts):
        images = torch.stack([image(height, width).roll(9 * i, 2) for i in range(len(counts))])
        return images * 4 - 2, [some_boxes(count) for count in counts]

    first = inputs(256, 320, 40, 25)
    calibrate(model.to(DEVICE).eval(), lambda: model(*first))
    fast = optimize(model)
    fast(*first)
    report = explain(fast)
    heads = {f"box_heads.{i}" for i in range(3)}
    assert set(report.compiled) == {"backbone", "pooler", "semantic_head"} | heads, report
    assert all(len(plans) == 1 for plans in report.compiled.values())
    assert report.compiled["pooler"][0].count("roi_align: ") == 1
    with nothing_compiles():
        for args in (first, inputs(160, 224, 0, 33), inputs(64, 96, 1, 1)):
            (got, features), (wanted, expected) = fast(*args), model(*args)
            assert_close(features, expected)
            assert_same_detections(got, wanted, least=0)
            assert len(wanted[1]["boxes"]) > 0


def test_inception_whole_and_through_a_submodule():
    model = torchvision.models.inception_v3(init_weights=False, transform_input=True).eval()
    x = image(299, 299)[None] * 4 - 2
    if FULL:
        load_pretrained(model, "inception_v3")
    fast = optimize(placed(model))
    assert_close(fast(x), model(x))
    assert compiled(fast) == {""} and "PyTorch runs" not in explain(fast)
    x = torch.rand(2, 768, 17, 13, device=DEVICE)
    block = optimize(model.Mixed_6b)
    assert_close(block(x), model.Mixed_6b(x))
    assert compiled(block) == {""}
