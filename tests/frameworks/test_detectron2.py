import framework_models as models
import pytest
import torch
from detectors import picture, unmatched
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, RotatedBoxes
from torch_harness import assert_close

from detfuse.torch import explain, optimize

pytestmark = pytest.mark.filterwarnings("error:detfuse")


def boxes(kind, count):
    starts, sides = torch.rand(count, 2) * 300, torch.rand(count, 2) ** 2 * 600
    if kind == "ROIAlignRotated":
        return RotatedBoxes(torch.cat([starts, sides, torch.randn(count, 1) * 90], 1))
    return Boxes(torch.cat([starts, starts + sides], 1))


@pytest.mark.parametrize("simulate", [None, "sm_80"])
@pytest.mark.parametrize("kind", ["ROIAlignV2", "ROIAlignRotated", "ROIPool"])
def test_a_pooler_is_one_kernel(kind, simulate):
    model = ROIPooler(3, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 2, kind).eval()
    fast, maps = (
        optimize(model, simulate=simulate),
        [torch.randn(2, 8, it, it) for it in (96, 48, 24, 12)],
    )
    for counts in [(40, 30), (1, 0)]:
        lists = [boxes(kind, it) for it in counts]
        assert_close(fast(maps, lists), model(maps, lists))
    (plan,) = explain(fast).compiled[""]
    assert sum("roi_" in it for it in plan.splitlines() if it.startswith("  k")) == 1, plan


def test_the_panoptic_model_is_compiled():
    few = {
        "MODEL.RESNETS.DEPTH": 50,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 60,
        "TEST.DETECTIONS_PER_IMAGE": 20,
    }
    fast = optimize(model := models.detectron2(models.PANOPTIC, **few))
    for size in [(224, 320), (288, 192)]:
        got, wanted = (
            models.detectron2_detections(it, picture(*size, True)) for it in (fast, model)
        )
        assert len(wanted["boxes"]) and unmatched(got, wanted, 1e-3) <= 1
    assert explain(fast).share == 1
