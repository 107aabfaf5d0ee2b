"""Whole detectors as ONNX files, against ONNX Runtime: on the provider, and on detfuse alone."""

import functools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from detectors import detect, detector, export, picture, unmatched
from PIL import Image
from torch_harness import FULL

import detfuse.ort

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()
SMALL = {
    "min_size": 128,
    "max_size": 192,
    "rpn_post_nms_top_n_test": 64,  # With fewer, the provider expects no gain from the box head.
    "box_detections_per_img": 8,
}
BLANK = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1).repeat(1, 200, 200)

pytestmark = [
    pytest.mark.skipif(
        not (BUILD / "libdetfuse_ort.so").exists(), reason="the provider was not built"
    ),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(
    scope="module", params=["maskrcnn_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_320_fpn"]
)
def exported(request, tmp_path_factory):
    """Its threshold is above every score of the blank image."""
    model = detector(request.param, FULL, **({} if FULL else SMALL))
    with torch.no_grad():
        model.roi_heads.score_thresh = max([0.05, *model([BLANK])[0]["scores"].tolist()]) + 0.01
    return export(model, tmp_path_factory.mktemp("models") / f"{request.param}.onnx", FULL)


def assert_as_onnx_runtime(path, ours):
    alone, whole = onnxruntime.InferenceSession(path), picture(400, 600, FULL)
    for image in (whole, whole[:, :333, :570].contiguous()):
        wanted = detect(alone, image)
        assert len(wanted["boxes"]) >= 3
        assert unmatched(ours(image), wanted, 1e-3) <= len(wanted["boxes"]) // 25
    got, wanted = ours(BLANK), detect(alone, BLANK)
    assert len(got["boxes"]) == 0
    assert [it.shape for it in got.values()] == [it.shape for it in wanted.values()]


def test_the_provider_gives_the_same_detections(exported, capfd):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 1
    ours = detfuse.ort.session(exported, session_options=options)
    said, heads = capfd.readouterr().err, 2 if "mask" in exported.name else 1
    assert said.count("took part") == 1 + heads and said.count("_roi_align: ") == heads
    assert not re.search("left (Conv|Gemm|RoiAlign|part|the part)", said)
    assert_as_onnx_runtime(exported, functools.partial(detect, ours))


def test_the_file_is_one_plan(exported):
    model = detfuse.compile(exported, device="cpu")
    kernels, masks = model.explain(), "mask" in exported.name
    assert kernels.count("_roi_align: ") == 1 + masks and kernels.count("_paste_masks: ") == masks

    def run(image):
        outputs = model.run([image])
        return dict(zip(outputs.names, outputs, strict=True))

    assert_as_onnx_runtime(exported, run)


def test_the_example_draws_the_boxes_from_an_installed_package(exported, tmp_path):
    if "mask" not in exported.name or not (ROOT / ".venv-ort").exists():
        pytest.skip("it takes Mask R-CNN, and ONNX Runtime's library")
    prefix = tmp_path / "installed"
    found = f"-DCMAKE_PREFIX_PATH={prefix};{ROOT}/.venv-ort"
    for words in (
        ["--install", BUILD, "--prefix", prefix],
        ["-GNinja", prefix / "share/doc/detfuse/examples/provider", "-B", tmp_path, found],
        ["--build", tmp_path],
    ):
        subprocess.run(["cmake", *words], check=True)
    pixels = (picture(200, 300, FULL) * 255).byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(tmp_path / "in.png")
    env = os.environ | {"DETFUSE_DUMP_DIR": str(tmp_path / "dumps")}
    words = [tmp_path / "detect", exported, "in.png", "out.png"]
    said = subprocess.check_output(words, cwd=tmp_path, env=env, text=True)
    wanted = detect(onnxruntime.InferenceSession(exported), pixels / 255)
    boxes = wanted["boxes"][wanted["scores"] >= 0.5]
    assert said.count("label") == len(boxes) > 0 and len(list(tmp_path.glob("dumps/*"))) == 3
    left, top = boxes[0, :2].int().tolist()
    assert np.array(Image.open(tmp_path / "out.png"))[top, left].tolist() == [0, 255, 0]
