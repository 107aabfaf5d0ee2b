"""ArgMax, TopK and NonMaxSuppression against ONNX Runtime, index for index."""

import numpy as np
import onnxruntime
import pytest
from cli_harness import DEVICES, Case, detfuse, model, node
from node_tests import check, node_tests
from onnx import helper

everywhere = pytest.mark.parametrize("device", DEVICES)
INT64_MAX = np.array([2**63 - 1])


def ties(*shape, dtype=np.float32):
    """Few values, among which are both zeros."""
    rng = np.random.default_rng(shape)
    return (rng.integers(0, 4, shape) * rng.choice([-1.0, 1.0], shape)).astype(dtype)


def on_a_grid(images, count):
    """Many a pair has an IoU of exactly a half. Some are flat, flipped or not finite."""
    rng = np.random.default_rng([images, count])
    corners = rng.integers(0, 7, (images, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-2, 6, corners.shape)], 2).astype("f")
    boxes.flat[::41] = rng.choice([np.nan, np.inf, -np.inf], boxes.flat[::41].shape)
    return boxes


def assert_same(nodes, inputs, weights, folder, device, **how):
    outputs = how.pop("outputs", [name for it in nodes for name in it.output])
    proto = model(nodes, inputs, weights, outputs=outputs, **how)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    got = Case(folder, proto, inputs).run(device=device)
    for name, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got[name], wanted, name, strict=True)
    return got


def top_k(inputs, name, **attributes):
    return helper.make_node("TopK", inputs.split(","), [f"{name}_values", name], **attributes)


def nms(inputs, output="y", **attributes):
    return node("NonMaxSuppression", inputs, output, **attributes)


@pytest.mark.parametrize("name", node_tests("ArgMax", "ArgMin", "TopK", "NonMaxSuppression"))
def test_onnx_node_tests(name, tmp_path):
    check(name, tmp_path)


@everywhere
def test_arg_max_breaks_ties_and_passes_over_nan(device, tmp_path):
    x = ties(3, 21, 10)
    x.flat[::13] = np.nan
    nodes = [
        node("ArgMax", "x", "first", axis=1, keepdims=0),
        node("ArgMax", "x", "last", axis=-1, select_last_index=1),
        node("ArgMin", "x", "least"),
        node("ArgMin", "whole", "last_least", axis=1, select_last_index=1),
        top_k("x,one", "top", axis=1),
    ]
    inputs = {"x": x, "whole": ties(4, 9, dtype=np.int32)}
    assert_same(nodes, inputs, {"one": np.array([1])}, tmp_path, device)


@everywhere
def test_top_k_breaks_ties(device, tmp_path):
    """ONNX Runtime takes another path for one element, for a few and for most."""
    nodes = [top_k(f"x,k{k}", f"y{k}", axis=1, largest=k % 2) for k in (1, 4, 251)]
    weights = {f"k{k}": np.array([k]) for k in (1, 4, 251)}
    assert_same(nodes, {"x": ties(2, 300, 2)}, weights, tmp_path, device)


@everywhere
@pytest.mark.parametrize("k", [0, 3, 7])
def test_top_k_of_a_k_that_the_run_tells(device, k, tmp_path):
    inputs = {"x": ties(2, 7), "k": np.array([k])}
    assert_same([top_k("x,k", "y")], inputs, {}, tmp_path, device, shapes={"x": ["n", "w"]})


@everywhere
def test_top_k_refuses_a_run_whose_k_is_too_large(device, tmp_path):
    inputs = {"x": ties(2, 7), "k": np.array([9])}
    proto = model([top_k("x,k", "y")], inputs)
    assert "must be at most 7" in Case(tmp_path, proto, inputs).refusal(device=device)


def test_top_k_takes_k_from_an_attribute_or_from_a_shape(tmp_path):
    inputs = {"x": ties(2, 9)}
    assert_same([top_k("x", "y", k=4)], inputs, {}, tmp_path, "ref", opset=9)
    nodes = [node("Shape", "x", "k", end=1), top_k("x,k", "y")]
    assert_same(nodes, inputs, {}, tmp_path, "ref", shapes={"x": ["n", "w"]}, outputs=["y"])


@everywhere
def test_nms_on_ties_edges_and_odd_boxes(device, tmp_path):
    """Without a threshold, ONNX Runtime's order is undefined once a score is NaN."""
    spoilt = ties(2, 3, 90)
    spoilt.flat[::7] = np.nan
    inputs = {"boxes": on_a_grid(2, 90), "scores": ties(2, 3, 90), "spoilt": spoilt}
    inputs |= {"iou": np.float32([0.25]), "most": np.array(11)}
    weights = {"all": INT64_MAX, "half": np.float32(0.5), "zero": np.float32([0])}
    nodes = [
        nms("boxes,scores,all,half", "corners"),
        nms("boxes,scores,all,half", "centres", center_point_box=1),
        nms("boxes,spoilt,most,iou,zero", "above_zero"),
        nms("boxes,scores,most", "apart"),
        nms("boxes,scores", "none"),
    ]
    got = assert_same(nodes, inputs, weights, tmp_path, device)
    assert len(got["none"]) == 0 < len(got["above_zero"]) < len(got["corners"]) < spoilt.size


@everywhere
def test_nms_rounds_each_step_of_the_iou_as_onnx_runtime_does(device, tmp_path):
    """Each pair's IoU is within a few last places of the threshold, to either side."""
    rng = np.random.default_rng(0)
    corners, sides = rng.uniform(0, 50, (2, 150, 1, 2))
    first = np.concatenate([corners, corners + sides], 2)
    second = first + sides[..., :1] * [1, 0, 1, 0] * (0.3 / 1.7)
    boxes = np.concatenate([first, second], 1).astype("f")
    inputs = {"boxes": boxes, "scores": np.ones((150, 1, 2), "f")}
    weights = {"all": INT64_MAX, "iou": np.float32(0.7)}
    got = assert_same([nms("boxes,scores,all,iou")], inputs, weights, tmp_path, device)
    assert 190 < len(got["y"]) < 260


@everywhere
def test_nms_stops_at_the_rows_that_an_export_takes(device, tmp_path):
    inputs = {"boxes": on_a_grid(1, 200), "scores": ties(1, 1, 200)}
    weights = {"all": INT64_MAX, "iou": np.float32(0.5)}
    weights |= {f"c{it}": np.array([it]) for it in (0, 1, 2, 20)}
    nodes = [
        nms("boxes,scores,all,iou", "kept"),
        node("Gather", "kept,c2", "column", axis=1),
        node("Squeeze", "column,c1", "indices"),
        node("Slice", "indices,c0,c20"),
    ]
    assert_same(nodes, inputs, weights, tmp_path, device, outputs=["y"])
    assert "limit=20" in detfuse("opt", tmp_path / "model.onnx", "--arch=sm_80").stdout


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (nms("boxes,scores,one,two"), "its IoU threshold is 2 but must be from 0 to 1"),
        (nms("boxes,scores,two"), '"two", must be one integer'),
        (nms("boxes,scores,one,scores"), '"scores", must be one float'),
        (nms("boxes,scores", center_point_box=2), "center_point_box is 2"),
        (nms("scores,boxes"), "the length of a box"),
        (top_k("boxes,nine", "y"), "the count is 9 but must be at most 4"),
        (top_k("boxes", "y"), "input 1 is missing"),
    ],
)
def test_bad_operands_are_named(bad, words, tmp_path):
    inputs = {"boxes": on_a_grid(1, 5), "scores": ties(1, 1, 5)}
    weights = {"one": np.array([1]), "two": np.float32([2]), "nine": np.array([9])}
    assert words in Case(tmp_path, model([bad], inputs, weights), inputs).refusal(device="ref")
