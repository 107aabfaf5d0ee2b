"""What torchvision's detectors do after their heads: selecting boxes, and pasting masks."""

import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from detectors import calibrate, detector, picture, unmatched
from torch import nn
from torch_harness import (
    DEVICE,
    GPU,
    SIMULATED,
    Function,
    assert_close,
    compiled,
    nothing_compiles,
    placed,
    waits,
)
from torchvision.models.detection import MaskRCNN, roi_heads, transform
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import boxes as box_ops

from detfuse.torch import explain, optimize

SELECTING, PASTING = "roi_heads.postprocess_detections", "transform.postprocess"
# For an image of 40 rows and 50 columns.
EDGE_BOXES = [
    [0, 0, 50, 40],
    [-20.5, -7.2, 80.1, 66],
    [10, 10, 10, 10],
    [3.3, 4.4, 5.1, 30],
    [49.5, 39.5, 50, 40],
    [-0.9, -0.9, 0.4, 0.4],
    [20, 5, 12, 30],
    [7, 7, 35, 35],  # It grows to whole numbers.
]


def assert_same_detections(got, wanted, least=1):
    for a, b in zip(got, wanted, strict=True):
        assert list(a) == list(b) and len(b["boxes"]) >= least
        assert unmatched(a, b, 1e-3) <= len(b["boxes"]) // 25
        assert all(a[it].dtype == b[it].dtype and a[it].shape[1:] == b[it].shape[1:] for it in b)


@functools.cache
def small_mask_rcnn():
    """It has so few boxes that `batched_nms` takes all classes at once."""
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    model = MaskRCNN(
        backbone,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((8, 24),), ((0.5, 2),)),
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_test=30,
        box_head=nn.Sequential(nn.Flatten(), nn.Linear(8 * 7 * 7, 16)),
        box_predictor=FastRCNNPredictor(16, 5),
        box_detections_per_img=20,
        mask_head=MaskRCNNHeads(8, [4], 1),
        mask_predictor=MaskRCNNPredictor(4, 4, 5),
    ).eval()
    calibrate(model, lambda: model([picture(60, 90)]))
    return placed(model)


def images(*sizes):
    return [picture(*size).to(DEVICE) for size in sizes]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {}),
        (
            "maskrcnn_resnet50_fpn",
            {
                "min_size": 96,
                "max_size": 160,
                "rpn_post_nms_top_n_test": 20,
                "box_score_thresh": 0.001,
            },
        ),
    ],
)
def test_a_detector_makes_at_most_ten_reads(name, options):
    model = detector(name, box_detections_per_img=12, **options).to(DEVICE)
    fast = optimize(model)
    fast(images((120, 160)))
    got, after = waits(fast, images((150, 100)))
    wanted, before = waits(model, images((150, 100)))
    assert_same_detections(got, wanted, least=5)
    assert after["scalars"] == 0 and after.total() <= 10, (before, after)
    assert PASTING not in explain(fast).left
    assert (before["scalars"] > 100 and before["unique"]) or "mask" not in name


def test_the_detections_are_the_same_at_every_size():
    model = small_mask_rcnn()
    fast = optimize(model, simulate=GPU)
    fast(images((60, 90)))
    assert compiled(fast) >= {SELECTING, PASTING}
    with nothing_compiles():
        got, count = waits(fast, images((50, 47)))
    assert_same_detections(got, model(images((50, 47))), least=10)
    assert count == {"nonzero": 2, "plans": 1, "nms": 2}  # The first two are the RPN's.


@pytest.mark.parametrize("simulate", SIMULATED)
def test_a_detector_whose_boxes_are_taken_class_by_class(simulate):
    model, image = copy.deepcopy(small_mask_rcnn()), images((60, 90))
    model.transform.min_size, model.transform.max_size = (128,), 192
    model.rpn._pre_nms_top_n["testing"], model.rpn._post_nms_top_n["testing"] = 1200, 300
    model.roi_heads.score_thresh = 0.0
    fast = optimize(model, simulate=simulate)
    fast(image)
    (got, after), (wanted, before) = waits(fast, image), waits(model, image)
    assert_same_detections(got, wanted, least=10)
    assert before["unique"] == 2 or DEVICE == "cuda"
    assert after.total() <= (7 if simulate else 8), after


def test_a_batch_of_images():
    model, batch = small_mask_rcnn(), images((60, 90), (70, 40), (33, 33))
    fast = optimize(model)
    fast(batch)
    got, count = waits(fast, batch[::-1])
    assert_same_detections(got, model(batch[::-1]))
    assert count["scalars"] == 0


@pytest.mark.parametrize("empty_first", [False, True])
def test_an_image_with_no_detection(empty_first):
    model, image = copy.deepcopy(small_mask_rcnn()), images((60, 90))
    fast, bias = optimize(model), model.roi_heads.box_predictor.cls_score.bias
    for empty in (empty_first, not empty_first):
        bias[0] = 50 * empty  # That of the background.
        fast(image)
        got, count = waits(fast, image)
        assert_same_detections(got, model(image), least=0 if empty else 10)
        assert (got[0]["masks"].shape == (0, 1, 60, 90)) == empty
        assert count["scalars"] == 0 and PASTING in compiled(fast)


@pytest.mark.parametrize("excluded", ["transform", "transform.postprocess"])
def test_an_excluded_module_pastes_by_itself(excluded):
    fast = optimize(small_mask_rcnn(), exclude=excluded)
    fast(images((60, 90)))
    assert "backbone" in compiled(fast) and PASTING not in compiled(fast)


# Selecting


class Selector(nn.Module):
    """Its count keeps a trace from standing for it, as a branch does for the heads themselves."""

    def __init__(self):
        super().__init__()
        self.heads, self.calls = small_mask_rcnn().roi_heads, 0
        self.eval()

    def forward(self, logits, deltas, proposals):
        self.calls += 1
        sizes = [(60 + i, 90) for i in range(len(proposals))]
        return self.heads.postprocess_detections(logits, deltas, proposals, sizes)


def predictions(*counts, background=0):
    logits = torch.randn(sum(counts), 5) * 2 + torch.tensor([background, 0, 0, 0, 0])
    boxes = [(torch.rand(it, 2, 2).sort(1).values * 100).flatten(1) for it in counts]
    return placed((logits, torch.randn(sum(counts), 20), boxes))


@pytest.mark.parametrize("first", [{}, {"background": 50}])
def test_a_gpu_waits_once_for_the_thresholds_of_a_batch(first):
    model = Selector()
    fast = optimize(model, simulate=GPU)
    fast(*predictions(20, 9, **first))
    assert compiled(fast) == {"heads.postprocess_detections"}
    with nothing_compiles():
        for args in (predictions(7, 30), predictions(0, 1), predictions(5, 5, background=50)):
            got, count = waits(fast, *args)
            assert_close(got, model(*args))
            assert count["plans"] == 1 and count.total() == 1 + sum(len(it) > 0 for it in got[0])
    many = predictions(600, 3)  # On the CPU, `batched_nms` would take each class in turn.
    got, count = waits(fast, *many)
    assert_close(got, model(*many))
    assert count.total() <= 4 and not count["nonzero"]
    assert waits(model, *predictions(7, 30))[1]["nonzero"] == 4


def test_a_patch_of_the_selection_runs_once_in_each_call():
    model, args, calls = Selector(), predictions(20), []
    fast = optimize(model, simulate=GPU)
    fast(*args)

    def first_three(boxes, scores, threshold):
        calls.append(threshold)
        return scores.argsort(descending=True)[:3]

    with mock.patch.object(box_ops, "nms", first_three):
        got = fast(*args)
        assert calls == [0.5] and len(got[0][0]) == 3
        assert_close(got, model(*args))


def test_the_cpu_leaves_the_selection_to_pytorch():
    fast = optimize(copy.deepcopy(Selector()).cpu())
    logits, deltas, (boxes,) = predictions(20)
    assert fast(logits.cpu(), deltas.cpu(), [boxes.cpu()])[0][0].numel() and not compiled(fast)


# Pasting


def paster(**options):
    model = Function(lambda *args: roi_heads.paste_masks_in_image(*args))
    return model, optimize(model, **options)


@pytest.mark.parametrize("simulate", SIMULATED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pasting_gives_torchvisions_pixels(dtype, simulate):
    model, fast = paster(simulate=simulate)
    corners = torch.rand(40 if simulate else 400, 2, 2).sort(1).values * torch.tensor([50, 40])
    boxes = torch.cat([torch.tensor(EDGE_BOXES), corners.flatten(1), corners.flatten(1).round()])
    masks, boxes = (it.to(DEVICE, dtype) for it in (torch.rand(len(boxes), 1, 28, 28), boxes))
    fast(masks[:1], boxes[:1], (9, 8))
    with nothing_compiles():
        for count, size in [(len(boxes), (40, 50)), (2, (70, 131)), (0, (5, 6))]:
            args = masks[:count], boxes[:count], size
            got, wanted = fast(*args), model(*args)
            assert_close(got, wanted, max(1e-5, 2 * torch.finfo(dtype).eps))
            assert got.is_contiguous()
    assert compiled(fast) == {""} and "PyTorch runs" not in explain(fast)


def test_a_box_off_the_image_pastes_nothing():
    """torchvision raises for these."""
    _, fast = paster()
    masks = torch.ones(4, 1, 7, 7, device=DEVICE)
    assert fast(masks, placed(torch.tensor(EDGE_BOXES[:4])), (40, 50)).any()
    nan = torch.nan
    boxes = [[-30, 5, -10, 20], [70, 5, 190, 20], [5, -90, 20, -50], [nan, 1, nan, 9]]
    assert not fast(masks, placed(torch.tensor(boxes)), (40, 50)).any()


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (transform, "paste_masks_in_image"),
        (roi_heads, "paste_mask_in_image"),
        (roi_heads, "expand_boxes"),
        (F, "pad"),
        (torch._C._nn, "upsample_bilinear2d"),
    ],
)
def test_a_patch_of_the_pasting_is_respected(owner, name):
    model = Function(lambda it, *args: it.postprocess(*args), small_mask_rcnn().transform)
    fast, sizes = optimize(model), [(40, 50)]
    boxes, masks = placed((torch.tensor(EDGE_BOXES[:4]), torch.rand(4, 1, 7, 7)))

    def run(model):
        given = [{"boxes": boxes, "masks": masks}]
        assert model(given, sizes, sizes) is given
        return given

    plain = run(fast)
    assert compiled(fast) == {"layers.0.postprocess"}
    with mock.patch.object(owner, name, halved(getattr(owner, name))):
        patched = run(fast)
        assert_close(patched, run(model))
    assert not torch.allclose(patched[0]["masks"], plain[0]["masks"])
    assert_close(run(fast), plain)


def test_other_tools_see_the_methods_as_they_were():
    model, image = small_mask_rcnn(), images((60, 90))
    fast = optimize(model)
    wanted = model(image)
    fast(image)
    assert waits(model, image)[1]["scalars"] > 100
    assert (
        inspect.unwrap(type(model.transform).postprocess).__code__.co_filename == transform.__file__
    )
    assert b"detfuse" not in (saved := pickle.dumps(fast))
    assert_close(pickle.loads(saved)(image), wanted, 0)
    assert_close(torch.jit.script(model)(image)[1], wanted)
    resize = torch.compile(
        lambda boxes: model.transform.postprocess([{"boxes": boxes}], [(4, 4)], [(8, 8)]),
        backend="eager",
        fullgraph=True,
    )
    assert_close(resize(wanted[0]["boxes"])[0]["boxes"], wanted[0]["boxes"] * 2)


def test_dynamo_follows_a_subclass_into_the_methods():
    class Shifting(transform.GeneralizedRCNNTransform):
        def postprocess(self, *args):
            return [{"boxes": it["boxes"] + 1} for it in super().postprocess(*args)]

    def resize(module, boxes):
        return module.postprocess([{"boxes": boxes}], [(4, 4)], [(8, 8)])[0]["boxes"]

    optimize(small_mask_rcnn())(images((60, 90)))
    module, boxes = Shifting(4, 4, [0], [1]).eval(), torch.rand(3, 4)
    whole = torch.compile(resize, backend="eager", fullgraph=True)
    assert_close(whole(module, boxes), boxes * 2 + 1)
    assert_close(optimize(Function(resize, module))(boxes), boxes * 2 + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masks_under_autocast(dtype):
    model = Function(lambda it, *args: it.postprocess(*args), small_mask_rcnn().transform)
    fast, sizes = optimize(model), ([(40, 50)], [(61, 77)])
    with torch.inference_mode(), torch.autocast(DEVICE, dtype):
        boxes, masks = placed((torch.tensor(EDGE_BOXES), torch.rand(8, 1, 7, 7).to(dtype)))
        got, wanted = (it([{"boxes": boxes, "masks": masks}], *sizes) for it in (fast, model))
    assert_close(got, wanted, 2 * torch.finfo(dtype).eps)
    assert compiled(fast) == {"layers.0.postprocess"}
