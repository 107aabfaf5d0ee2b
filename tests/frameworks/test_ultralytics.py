import copy

import framework_models as models
import pytest
import torch
from detectors import picture, unmatched
from torch_harness import assert_close, nothing_compiles

from detfuse.torch import explain, optimize

pytestmark = pytest.mark.filterwarnings("error:detfuse")


@pytest.mark.parametrize("name", ["yolo11n", "yolov8n-seg", "yolo11n-obb", "yolo11n-pose"])
def test_a_network_is_one_plan_for_every_size(name):
    network = models.yolo(name).model.fuse(verbose=False)
    fast, plain = optimize(network), copy.deepcopy(network)
    fast(picture(128, 128)[None])
    with nothing_compiles():
        for batch, *size in [(1, 128, 128), (1, 96, 160), (2, 96, 160), (1, 128, 128)]:
            images = picture(*size).expand(batch, -1, -1, -1).contiguous()
            assert_close(fast(images), plain(images))
            assert_close(network.model[-1].anchors, plain.model[-1].anchors, 0)
    report = explain(fast)
    assert len(report.compiled[""]) == 1 and not report.left and report.share == 1


@pytest.mark.parametrize("whole", [False, True])
def test_predict_runs_compiled_code_and_explain_follows_its_copy(whole):
    plain, wrapper = models.yolo(), models.yolo()
    if whole:
        fast = wrapper = optimize(wrapper.eval())
    else:
        fast = wrapper.model = optimize(wrapper.model)
    for size in [(240, 320), (320, 200)]:
        image = picture(*size, True)
        got, wanted = (
            models.yolo_detections(it, image, imgsz=320, conf=0.1) for it in (wrapper, plain)
        )
        assert len(wanted["boxes"]) and unmatched(got, wanted, 1e-3) <= len(wanted["boxes"]) // 20
        assert explain(fast).share > 0.95 and len(explain(fast).compiled) == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_its_torchscript_export_is_compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.jit.load(models.yolo().export(format="torchscript", imgsz=160))
    fast, image = optimize(model), picture(160, 160)[None]
    assert_close(fast(image), model(image))
    assert len(explain(fast).compiled[""]) == 1 and explain(fast).share == 1
