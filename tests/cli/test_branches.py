"""What exporters compute from sizes and counts: `If`, and scaling in fp32."""

import numpy as np
import onnxruntime
import pytest
from cli_harness import DEVICES, Case, assert_close, detfuse, model, node, noise
from onnx import TensorProto, helper, numpy_helper


def branch(*nodes):
    result = helper.make_empty_tensor_value_info(nodes[-1].output[0])
    return helper.make_graph(nodes, "branch", [], [result])


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def assert_matches(folder, proto, inputs, devices=DEVICES):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for device in devices:
        got = Case(folder, proto, inputs).run(device=device)
        assert_close(got["y"], session.run(None, inputs)[0])


def on_count(then, otherwise, test="Equal", against=0):
    """`kept` holds the positive elements of `x`, and the condition compares their number."""
    nodes = [
        node("Greater", "x,zero", "mask"),
        node("NonZero", "mask", "across"),
        node("Squeeze", "across,first", "rows"),
        node("Gather", "x,rows", "kept"),
        node("Size", "kept", "count"),
        node(test, "count,against", "condition"),
        node("If", "condition", then_branch=branch(*then), else_branch=branch(*otherwise)),
    ]
    weights = {"zero": np.float32(0), "first": np.int64([0]), "against": np.int64(against)}
    return model(nodes, {"x": noise(7)}, weights, shapes={"x": ["n"]})


NOTHING = [constant("t", np.zeros(0, "f4"))]
SCALED = [node("ReduceMax", "kept", "most"), node("Div", "kept,most", "e")]
BRANCHES = {
    "guard against no rows": on_count(NOTHING, SCALED),
    "the same the other way about": on_count(SCALED, NOTHING, "Greater"),
    "a default for no rows": on_count([constant("t", np.float32([-1, -2]))], SCALED),
    "nothing for a few rows": on_count(NOTHING, SCALED, "Less", 3),
    "a top-k in one": on_count(
        [node("Neg", "x", "t")],
        [node("Shape", "x", "n"), helper.make_node("TopK", ["x", "n"], ["e", "order"])],
        "Less",
        3,
    ),
    "one shape": on_count([node("Neg", "x", "t")], [node("Abs", "x", "e")], "Less", 3),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_an_if_on_a_count(name, tmp_path):
    for x in ([-1, -2], [1, -2, 4], [3, 1, -1, 2, 8]):
        assert_matches(tmp_path, BRANCHES[name], {"x": np.float32(x)})


def test_a_guard_against_no_rows_leaves_no_trace(tmp_path):
    case = Case(tmp_path, BRANCHES["guard against no rows"], {})
    text = detfuse("opt", case.model).stdout
    assert "concat(" not in text and "where(" not in text


def test_an_if_on_the_data(tmp_path):
    then, otherwise = branch(node("Neg", "x", "t")), branch(node("Exp", "x", "e"))
    nodes = [node("If", "flag", then_branch=then, else_branch=otherwise)]
    for flag in (True, False):
        inputs = {"x": noise(5), "flag": np.array(flag)}
        assert_matches(tmp_path, model(nodes, inputs), inputs)


@pytest.mark.parametrize(
    ("otherwise", "reason"),
    [
        ([node("Gather", "kept,first", "e")], "might fail when it is not taken"),
        ([node("Unsqueeze", "kept,first", "e")], "one branch gives f32[1] and the other"),
    ],
)
def test_an_if_that_a_plan_cannot_do_without_is_refused(otherwise, reason, tmp_path):
    proto = on_count([constant("t", np.float32([0]))], otherwise)
    said = Case(tmp_path, proto, {"x": noise(3)}).refusal()
    assert "known only at run time" in said and reason in said


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Round", "Identity"])
def test_a_size_that_is_scaled_to_fit(rounding, tmp_path):
    """At these sizes fp32 falls just short of a whole number, or just past one."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "sides", to=TensorProto.FLOAT),
        node("ReduceMin", "sides", "least"),
        node("Reciprocal", "least", "inverse"),
        node("Mul", "inverse,target", "wanted"),
        node("Min", "wanted,most", "scale"),
        node("Mul", "sides,scale", "scaled"),
        node(rounding, "scaled", "rounded"),
        node("Cast", "rounded", "sizes", to=TensorProto.INT64),
        node("Resize", "x,,,sizes", mode="linear"),
    ]
    weights = {"target": np.float32(32), "most": np.float32(2.5)}
    proto = model(nodes, {"x": noise(3, 3)}, weights, shapes={"x": ["h", "w"]})
    for shape in ((41, 47), (61, 55), (5, 9), (21, 21)):
        assert_matches(tmp_path, proto, {"x": noise(*shape)}, DEVICES[-1:])
    assert "let size0 = " in detfuse("opt", tmp_path / "model.onnx").stdout


@pytest.mark.parametrize("length", [0, 3, 4])
def test_a_rounded_float_that_is_no_size_may_be_anything(length, tmp_path):
    nodes = [
        node("Size", "x", "n"),
        node("Cast", "n", "real", to=TensorProto.FLOAT),
        node("Sub", "real,three", "gap"),
        node("Mul", "real,large", "scaled"),
        node("Div", "scaled,real", "ratio"),
        node("Div", "ratio,gap", "quotient"),
        node("Round", "quotient"),
    ]
    weights = {"three": np.float32(3), "large": np.float32(1e10)}
    proto, inputs = (
        model(nodes, {"x": noise(1)}, weights, shapes={"x": ["n"]}),
        {"x": noise(length)},
    )
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)[0]
    np.testing.assert_array_equal(Case(tmp_path, proto, inputs).run()["y"], expected)


def test_a_share_of_a_count_is_bounded(tmp_path):
    nodes = [
        node("NonZero", "x", "rows"),
        node("Size", "rows", "count"),
        node("Cast", "count", "real", to=TensorProto.FLOAT),
        node("Sub", "real,half", "less"),
        node("Mul", "less,half", "share"),
        node("Ceil", "share", "whole"),
        node("Cast", "whole", "end", to=TensorProto.INT64),
        node("Range", "zero,end,one"),
    ]
    weights = {"half": np.float32(0.5), "zero": np.int64(0), "one": np.int64(1)}
    for x in ([0, 0, 0], [1, 0, 1, 1, 1, 0]):
        inputs = {"x": np.float32(x)}
        assert_matches(tmp_path, model(nodes, inputs, weights), inputs)


def test_the_sum_of_a_large_mask_lists_no_coordinates(tmp_path):
    nodes = [node("Cast", "x", "ones", to=TensorProto.INT64), node("ReduceSum", "ones")]
    inputs = {"x": noise(3, 4, 5) > 0}
    assert_matches(tmp_path, model(nodes, inputs), inputs)
    assert "nonzero" not in detfuse("opt", tmp_path / "model.onnx").stdout


@pytest.mark.parametrize(
    "positions", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
def test_a_cubic_resize(positions, tmp_path):
    inputs = {"x": noise(1, 2, 5, 7)}
    how = {"mode": "cubic", "coordinate_transformation_mode": positions}
    for resize, weights in (
        (node("Resize", "x,,,sizes", **how), {"sizes": np.int64([1, 2, 1, 12])}),
        (
            node("Resize", "x,,scales", cubic_coeff_a=-0.5, **how),
            {"scales": np.float32([1, 1, 1.7, 0.6])},
        ),
    ):
        proto = model([resize], inputs, weights, shapes={"x": [1, 2, "h", "w"]})
        assert_matches(tmp_path, proto, inputs, DEVICES[-1:])
