"""Parts of detectors from both of torch's exporters, against torch and torchvision's results."""

import numpy as np
import pytest
from cli_harness import DEVICES, EXPORTS, Case, assert_close, exported

# The most kernels, layout conversions aside.
KERNELS = {
    "box_decode": 1,
    "box_head": 4,
    "deform_conv_batch_1": 1,
    "deform_conv_batch_33": 1,
    "detectron2_pooler": 1,
    "fpn": 5,
    "inverted_residual": 7,
    "mask_head": 3,
    "mmdet_pooler": 1,
    "mmdet_pooler_by_mask": 1,
    "padded_stem": 2,
    "ps_roi_align": 1,
    "ps_roi_align_adaptive": 1,
    "roi_align": 1,
    "rpn_head": 4,
    "semantic_head": 6,
    "strided_box_decode": 1,
    "torchvision_pooler": 1,
    "torchvision_pooler_two_images": 1,
}


@pytest.mark.parametrize("name", sorted(file.stem for file in EXPORTS.glob("*.onnx")))
def test_matches_torch_in_few_kernels(name, tmp_path):
    path, inputs, expected = exported(name)
    case = Case(tmp_path, path, inputs)
    for device in DEVICES:
        got = case.run(device=device)
        for key, y in expected.items():
            assert_close(got[key], y)
    assert 1 <= len(case.kernels("--precision=fp16")) <= KERNELS[name.split(".")[0]]


@pytest.mark.parametrize(
    "name", ["ps_roi_align", "ps_roi_align_adaptive", "mmdet_pooler", "detectron2_pooler"]
)
def test_the_hand_written_kernels_match_too(name, tmp_path):
    path, inputs, expected = exported(f"{name}.traced")
    case = Case(tmp_path, path, inputs)
    assert [kernel["kind"] for kernel in case.kernels("--disable=roi_align")] == [
        "roi_align_handwritten"
    ]
    assert_close(case.run("--disable=roi_align")["out0"], expected["out0"])


@pytest.mark.parametrize("name", ["deform_conv_batch_1", "deform_conv_batch_33", "box_head"])
def test_on_tensor_cores(name, tmp_path):
    path, inputs, expected = exported(f"{name}.traced")
    case = Case(tmp_path, path, inputs)
    assert case.kernels("--precision=fp16")[0]["kind"] == "conv_mma"
    assert_close(case.run("--precision=fp16")["out0"], expected["out0"], 1e-2)


@pytest.mark.parametrize("name", ["box_decode", "strided_box_decode"])
def test_box_decoding_stays_fp32(name, tmp_path):
    path, inputs, expected = exported(f"{name}.traced")
    assert_close(
        Case(tmp_path, path, inputs).run("--precision=fp16")["out0"], expected["out0"], 1e-6
    )


@pytest.mark.parametrize("name", ["torchvision_pooler", "mmdet_pooler", "box_head", "mask_head"])
@pytest.mark.parametrize("count", [0, 1])
def test_any_number_of_rois(name, count, tmp_path):
    path, inputs, expected = exported(f"{name}.traced")
    rois = list(inputs)[-1]
    got = Case(tmp_path, path, inputs | {rois: inputs[rois][:count]}).run()
    assert_close(got["out0"], expected["out0"][:count])


def test_a_new_image_size_compiles_nothing(tmp_path):
    path, inputs, _ = exported("inverted_residual.traced")
    cache, stored = tmp_path / "cache", []
    for image in (inputs["p0"], np.tile(inputs["p0"], (2, 3))[..., 1:]):
        Case(tmp_path, path, {"p0": image}).run("--check", env={"DETFUSE_CACHE_DIR": str(cache)})
        stored.append(set(cache.rglob("*")))
    assert stored[0] and stored[0] == stored[1]
