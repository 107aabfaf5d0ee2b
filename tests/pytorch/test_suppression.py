"""The plan that takes the place of the loop of `batched_nms` gives torchvision's very indices."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch_harness import DEVICE, SIMULATED, placed, waits
from torchvision.ops import boxes as box_ops

from detfuse.torch import explain, optimize, suppression

COUNT = 25_100 if DEVICE == "cuda" else 1_100  # Enough for the loop.
ONE_PLAN = {"lists": 1, "plans": 1}


class Suppress(nn.Module):
    def forward(self, boxes, scores, labels, iou=0.5):
        return box_ops.batched_nms(boxes, scores, labels, iou)


MODEL = Suppress().eval()


def candidates(classes=7):
    """Small whole numbers give many equal scores, and many IoUs that are exactly a threshold."""
    low, sides = torch.randint(12, (COUNT, 2)), torch.randint(1, 7, (COUNT, 2))
    boxes, scores = torch.cat([low, low + sides], 1).float(), torch.randint(40, (COUNT,)) / 40
    return placed([boxes, scores, torch.randint(classes, (COUNT,))])


def reads(fast, *args):
    got, count = waits(fast, *args)
    assert torch.equal(got, MODEL(*args))
    return count


def warmed(**options):
    fast = optimize(MODEL, **options)
    fast(*candidates())
    return fast


@pytest.mark.parametrize("simulate", SIMULATED)
def test_ties_and_thresholds(simulate):
    fast, args = warmed(simulate=simulate), candidates()
    # The floats that are nearest to 0.2 and 0.6 lie above them, and that to 0.7 below.
    for iou in (0.2, 0.6) if simulate else (0, 0.2, 0.5, 0.6, 0.7, 1):
        assert reads(fast, *args, iou) == ONE_PLAN
    assert waits(MODEL, *args)[1].total() == 16
    assert "batched_nms" in explain(fast)


@pytest.mark.parametrize("simulate", SIMULATED)
def test_odd_boxes_scores_and_labels(simulate):
    boxes, scores, labels = candidates()
    boxes += torch.rand_like(boxes) * 2  # Some are now inside out.
    for odd in (torch.nan, torch.inf, -torch.inf, -0.0):
        for values in (boxes.view(-1), scores):
            values[torch.randint(len(values), (50,))] = odd
    labels = (labels.square() // 5 - 3) * 10**12
    assert reads(warmed(simulate=simulate), boxes.t().contiguous().t(), scores, labels) == ONE_PLAN


@pytest.mark.parametrize("classes", [1, 90, 3000])
def test_any_number_of_classes(classes):
    boxes, scores, labels = candidates(classes)
    assert reads(warmed(), boxes, scores, labels.int()) == ONE_PLAN


def test_under_autocast():
    boxes, scores, labels = candidates()
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        fast = warmed()
        for given in (boxes / 3, (boxes / 3).bfloat16()):
            assert reads(fast, given, scores.bfloat16(), labels) == ONE_PLAN


def test_the_loop_takes_what_the_plan_cannot():
    fast, (boxes, scores, labels) = warmed(), candidates()
    assert reads(fast, boxes.double(), scores.double(), labels)["unique"]
    assert reads(fast, boxes, scores, labels.float())["unique"]
    assert reads(fast, boxes, scores, labels, -0.5)["unique"]
    with pytest.raises(IndexError):
        fast(boxes[1:], scores, labels)
    labels[:50] = torch.arange(50)
    with mock.patch.object(suppression, "MAX_CELLS", 0):
        assert reads(fast, boxes, scores, labels.masked_fill(labels < 7, 0))["unique"]


def test_it_can_be_excluded():
    assert reads(warmed(exclude="batched_nms"), *candidates())["unique"]


def test_a_plan_that_does_not_compile_warns_once():
    fast = optimize(MODEL, disable="no_such_rule")
    with pytest.warns(
        UserWarning, match="batched_nms runs its original code.*no_such_rule"
    ) as said:
        assert all(reads(fast, *candidates())["unique"] for _ in range(2))
    assert len(said) == 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [(box_ops, "nms"), (torch.ops.torchvision, "nms"), (torch, "unique")],
)
def test_a_patch_is_respected(owner, name):
    fast, args, original = warmed(), candidates(), getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args: original(*args)[:3]):
        assert reads(fast, *args)["unique"]
    assert reads(fast, *args) == ONE_PLAN


def test_other_tools_see_the_loop():
    fast, args = warmed(), candidates()
    assert torch.equal(torch.jit.script(box_ops.batched_nms)(*args, 0.5), fast(*args))
    assert torch.equal(torch.compile(MODEL, backend="eager")(*args), fast(*args))
