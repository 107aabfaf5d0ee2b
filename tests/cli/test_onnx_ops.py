"""Each imported op against ONNX Runtime, on the interpreter and on the kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import DEVICES, EXPORTS, Case, assert_close, exported, model, node, noise

X = {"x": noise(2, 6, 9, 8)}
W = {"w": noise(4, 6, 3, 2), "b": noise(4)}
ROIS = {
    "x": noise(2, 4, 12, 10),
    "r": np.float32([[1, 2, 15, 20], [-6, -3, 9, 30], [5, 5, 5.5, 6], [14, 3, 28, 9]]),
    "i": np.int64([0, 1, 1, 0]),
}
# Halves, a reversed box, one off the map and an enormous one.
ODD_ROIS = [[0, -0.5, 2.5, 6.5, 8.5], [1, 7, 8, 2, 3], [0, 20, 0, 30, 9], [1, -1e6, -9, 1e6, 1e4]]
NORM = {"s": noise(6), "b": noise(6, seed=1), "m": noise(6, seed=2), "v": noise(6, seed=3) ** 2}
BOUND = {"c": np.float32(0.25)}


def roi_align(opset, **attributes):
    sizes = dict(output_height=3, output_width=2, spatial_scale=0.5)
    return [node("RoiAlign", "x,r,i", **sizes, **attributes)], ROIS, {}, opset


def pool(opset=12, **attributes):
    return [node("MaxPool", "x", kernel_shape=[3, 2], **attributes)], X, {}, opset


CASES = {
    "conv": (
        [node("Conv", "x,w,b", pads=[0, 2, 1, 0], strides=[2, 1], dilations=[1, 3])],
        X,
        W,
        10,
    ),
    "conv_same_upper": ([node("Conv", "x,w", auto_pad="SAME_UPPER", strides=[2, 1])], X, W, 11),
    "conv_same_lower": ([node("Conv", "x,w,", auto_pad="SAME_LOWER", strides=[3, 1])], X, W, 22),
    "conv_valid": ([node("Conv", "x,w", auto_pad="VALID", kernel_shape=[3, 2])], X, W, 13),
    "conv_grouped": ([node("Conv", "x,w", group=2)], X, {"w": noise(8, 3, 1, 1)}, 17),
    "conv_weights_at_run_time": ([node("Conv", "x,w,b")], X | W, {}, 17),
    "pool": pool(strides=[2, 2], pads=[1, 0, 1, 1], dilations=[2, 1]),
    "pool_ceil": pool(22, strides=[4, 4], ceil_mode=1),
    "pool_same_lower": pool(strides=[2, 1], auto_pad="SAME_LOWER"),
    "roi_opset_10": roi_align(10),
    "roi_opset_16": roi_align(16, sampling_ratio=2),
    "roi_unaligned": roi_align(16, coordinate_transformation_mode="output_half_pixel"),
    "roi_max": roi_align(16, mode="max", sampling_ratio=2),
    "max_roi_pool": (
        [node("MaxRoiPool", "x,r", pooled_shape=[3, 2], spatial_scale=0.5)],
        {"x": ROIS["x"] - 1, "r": np.float32(np.c_[ROIS["i"], ROIS["r"]])},
        {},
        13,
    ),
    "max_roi_pool_of_odd_boxes": (
        [node("MaxRoiPool", "x,r", pooled_shape=[7, 7])],
        {"x": ROIS["x"], "r": np.float32(ODD_ROIS)},
        {},
        21,
    ),
    "batch_norm": ([node("BatchNormalization", "x,s,b,m,v", epsilon=0.1)], X, NORM, 15),
    "batch_norm_at_run_time": ([node("BatchNormalization", "x,s,b,m,v")], X | NORM, {}, 10),
    "clip_attributes": ([node("Clip", "x", min=-0.5, max=0.25)], X, {}, 10),
    "clip_upper_only": ([node("Clip", "x,,c")], X, BOUND, 13),
    "prelu": ([node("PRelu", "x,s")], X, {"s": noise(6, 1, 1)}, 16),
    "concat": ([node("Concat", "x,z,x", axis=-1)], X | {"z": noise(2, 6, 9, 3)}, {}, 13),
    "transpose": ([node("Transpose", "x")], X, {}, 21),
    "identity": ([node("Identity", "x")], X, {}, 19),
}
for op in ("Add", "Sub", "Mul", "Div"):
    CASES[op] = ([node(op, "z,x")], X | {"z": noise(9, 1)}, {}, 14)
for op in ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"):
    CASES[op] = ([node(op, "x")], {"x": 4 * noise(3, 50)}, {}, 14)
for op in ("Abs", "Neg", "Exp", "Floor", "Ceil", "Round", "Reciprocal"):
    CASES[op] = ([node(op, "x")], {"x": np.float32([-2.5, -1.5, -0.3, 0.5, 1.5, 7])}, {}, 14)
for op in ("Log", "Sqrt"):
    CASES[op] = ([node(op, "x")], {"x": noise(50) ** 2}, {}, 14)
for power in (0.5, -0.5, 2, 3, -1):
    CASES[f"Pow_{power}"] = (
        [node("Pow", "x,c")],
        {"x": noise(9) ** 2},
        {"c": np.float32(power)},
        15,
    )
for op in ("Min", "Max", "Sum"):
    CASES[op] = ([node(op, "z,x,c")], X | {"z": noise(9, 1)}, BOUND, 14)
for op in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
    nodes = [node(op, "x,z", "t"), node("Where", "t,x,c")]
    CASES[op] = (nodes, {"x": noise(4, 9).round(), "z": noise(9).round()}, BOUND, 16)
for op in ("GlobalAveragePool", "GlobalMaxPool", "Softmax", "Flatten"):
    CASES[op] = ([node(op, "x")], X, {}, 13)
for mode in ("nearest", "linear"):
    for rule in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"):
        nodes = [node("Resize", "x,,s", mode=mode, coordinate_transformation_mode=rule)]
        CASES[f"resize_{mode}_{rule}"] = (nodes, X, {"s": np.float32([1, 1, 1.7, 0.6])}, 13)
for mode in ("constant", "edge", "reflect"):
    pads = {"p": np.int64([0, 1, 2, 0, 0, 0, 1, 3])}
    CASES[f"pad_{mode}"] = ([node("Pad", "x,p,c", mode=mode)], X, pads | BOUND, 13)


def with_lists(op, opset, *lists, **attributes):
    weights = {f"l{i}": np.int64(values) for i, values in enumerate(lists)}
    return [node(op, ",".join(["x", *weights]), **attributes)], X, weights, opset


def transposed(**attributes):
    return [node("ConvTranspose", "x,w", **attributes)], X, {"w": noise(6, 5, 3, 2)}, 17


def quantised(scale, zero, **attributes):
    nodes = [
        node("QuantizeLinear", "x,s,z", "q", **attributes),
        node("DequantizeLinear", "q,s,z", **attributes),
    ]
    return nodes, X, {"s": scale, "z": zero}, 13


AVERAGE = dict(kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])
MATRICES = {"x": noise(7, 5), "w": noise(3, 7), "b": noise(5, 1)}
CASES |= {
    "transposed": transposed(strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]),
    "transposed_grouped": transposed(group=2, dilations=[2, 1]),
    "transposed_same": transposed(strides=[2, 2], auto_pad="SAME_UPPER"),
    "gemm": ([node("Gemm", "x,w,b", transA=1, transB=1, alpha=0.5, beta=2.0)], MATRICES, {}, 13),
    "matmul_broadcast": ([node("MatMul", "x,w")], X | {"w": noise(6, 8, 4)}, {}, 13),
    "matmul_vector": ([node("MatMul", "x,w")], X, {"w": noise(8)}, 13),
    "average": ([node("AveragePool", "x", **AVERAGE)], X, {}, 11),
    "average_with_pads": ([node("AveragePool", "x", count_include_pad=1, **AVERAGE)], X, {}, 11),
    "mean_by_attribute": with_lists("ReduceMean", 13, axes=[-1, 1], keepdims=0),
    "mean_by_input": with_lists("ReduceMean", 18, [2]),
    "softmax_flattens_before_13": with_lists("Softmax", 11, axis=2),
    "instance_norm": ([node("InstanceNormalization", "x,s,b")], X, NORM, 13),
    "group_norm": ([node("GroupNormalization", "x,s,b", num_groups=2)], X, NORM, 21),
    "layer_norm": ([node("LayerNormalization", "x,s,b")], X, {"s": noise(8), "b": -noise(8)}, 17),
    "layer_norm_of_maps": (
        [node("LayerNormalization", "x,s", axis=-2, epsilon=0.5)],
        X | {"s": noise(9, 8)},
        {},
        17,
    ),
    "resize_to_sizes": ([node("Resize", "x,,,s")], X, {"s": np.int64([2, 6, 4, 13])}, 13),
    "slice": with_lists("Slice", 13, [-2, 1], [-100, 2**63 - 1], [3, 1], [-2, 3]),
    "reshape": with_lists("Reshape", 14, [0, -1, 4]),
    "unsqueeze": with_lists("Unsqueeze", 13, [-1, 1]),
    "expand": with_lists("Expand", 13, [3, 1, 1, 9, 1]),
    "gather": with_lists("Gather", 13, [[5, -1], [0, 2]], axis=1),
    "quantiser": quantised(np.float32(0.0125), np.uint8(120)),
    "quantiser_by_channel": quantised(NORM["v"] + np.float32(0.1), np.int8(range(6)), axis=1),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name, tmp_path):
    nodes, inputs, weights, opset = CASES[name]
    proto = model(nodes, inputs, {key: np.asarray(x) for key, x in weights.items()}, opset)
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    (expected,) = session.run(None, inputs)
    for device in DEVICES:
        assert_close(Case(tmp_path, proto, inputs).run(device=device)["y"], expected)


ACTIVATIONS = {
    "erf": node("Erf", "x"),
    "gelu": node("Gelu", "x"),
    "gelu_tanh": node("Gelu", "x", approximate="tanh"),
    "mish": node("Mish", "x"),
    "softplus": node("Softplus", "x"),
    "elu": node("Elu", "x"),
    "elu_alpha": node("Elu", "x", alpha=0.25),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_at_every_magnitude(name, tmp_path):
    sizes = np.float32([*np.geomspace(1e-20, 1e10, 61), *np.linspace(0, 12, 400)])
    inputs = {"x": np.float32([*sizes, *-sizes, np.inf, np.nan])}
    proto = model([ACTIVATIONS[name]], inputs, opset=20)
    (theirs,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    case = Case(tmp_path, proto, inputs)
    defined = case.run(device="ref")["y"]
    np.testing.assert_allclose(defined[:-1], theirs[:-1], rtol=2e-6, atol=2e-6)
    assert np.isnan(defined[-1])  # As the spec says. ONNX Runtime's Erf gives a number.
    # Small results keep their digits, but in GELU's tail, where the frameworks lose them too.
    floor = np.where((inputs["x"] < -1) & name.startswith("gelu"), 1e-6, 1e-36)[:-2]
    for device in DEVICES[1:]:
        for flags in ([], ["--no-fuse"]):
            got = case.run(*flags, device=device)["y"]
            np.testing.assert_array_equal(got[-2:], defined[-2:])
            assert (abs(got[:-2] - defined[:-2]) <= 3e-6 * abs(defined[:-2]) + floor).all()


@pytest.mark.parametrize("op", ["Gelu", "LayerNormalization"])
def test_a_composite_op_on_fp16_rounds_once(op, tmp_path):
    inputs = {"x": np.float16(300 * noise(5, 64))}  # Its squares are past fp16's range.
    nodes = [node(op, "x" if op == "Gelu" else "x,s")]
    wide = {"x": np.float32(inputs["x"])}
    proto = model(nodes, wide, {"s": np.ones(64, "f4") * 3}, 20)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, wide)
    case = Case(tmp_path, model(nodes, inputs, {"s": np.ones(64, "f2") * 3}, 20), inputs)
    for device in DEVICES:
        assert_close(case.run(device=device)["y"], np.float16(expected), 1e-3)


def test_a_layer_norm_whose_rows_have_a_symbolic_length(tmp_path):
    nodes = [node("LayerNormalization", "x,s", "n"), node("Add", "n,x")]
    proto = model(nodes, X, {"s": noise(8)}, shapes={"x": [2, 6, 9, "w"]})
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, X)
    # A row of one element would broadcast against the scale, which ONNX forbids.
    narrow = Case(tmp_path, proto, {"x": noise(2, 6, 9, 1)})
    for device in DEVICES:
        assert "must be" in narrow.refusal(device=device)
    for device in DEVICES:
        assert_close(Case(tmp_path, proto, X).run(device=device)["y"], expected)


def test_a_layer_norm_that_cannot_be_imported(tmp_path):
    for scale, more, reason in [(7, {}, "scale"), (8, {"stash_type": 16}, "statistics")]:
        proto = model([node("LayerNormalization", "x,s", **more)], X, {"s": noise(scale)})
        assert reason in Case(tmp_path, proto, X).refusal()


def test_int64_is_never_truncated(tmp_path):
    inputs = {"x": np.int64([2**53 + 1, -(2**62) - 3, 5]), "z": np.int64([2, 2**40, 2**32 + 5])}
    nodes = [node("Add", "x,z", "a"), node("Max", "a,x"), node("Equal", "x,z", "e")]
    case = Case(tmp_path, model(nodes, inputs, outputs="ye"), inputs)
    for device in DEVICES:
        got = case.run(device=device)
        assert got["y"].tolist() == (inputs["x"] + inputs["z"]).tolist() and not got["e"].any()


def test_a_batch_index_past_32_bits_names_no_image(tmp_path):
    inputs = ROIS | {"i": np.int64([0, 2**32, 2**32 + 1, 1])}
    case = Case(tmp_path, model(roi_align(16)[0], inputs), inputs)
    for flags in ([], ["--no-fuse"]):
        assert case.run(*flags)["y"].any(axis=(1, 2, 3)).tolist() == [True, False, False, True]


def test_shape_arithmetic_launches_nothing(tmp_path):
    nodes = [
        node("Shape", "x", "s"),
        node("Gather", "s,last", "sides"),
        node("ReduceProd", "sides", "area"),
        node("Concat", "rest,area", "shape", axis=0),
        node("Reshape", "x,shape", "flat"),
        node("Shape", "flat", "flat_shape"),
        node("ConstantOfShape", "flat_shape", "zeros"),
        node("Max", "flat,zeros"),
    ]
    weights = {"last": np.int64([2, 3]), "rest": np.int64([-1])}
    case = Case(tmp_path, model(nodes, X, weights, shapes={"x": ["n", 6, "h", "w"]}), X)
    assert_close(case.run()["y"], np.maximum(X["x"], 0).reshape(12, 72), 0)
    assert [kernel["ops"] for kernel in case.kernels()] == [["max"]]


def mmcv(op, inputs, weights, **attributes):
    proto = model(
        [node(op, ",".join(inputs | weights), domain="mmcv", **attributes)], inputs, weights
    )
    proto.opset_import.add(domain="mmcv", version=1)
    return proto


def test_mmcv_roi_align(tmp_path):
    ramp = np.float32(np.arange(4)[:, None] * 10 + np.arange(4))  # A sample spells its position.
    inputs = {
        "x": np.stack([ramp, -ramp])[:, None],
        "r": np.float32([[0, 2, 2, 6, 6], [1, 2, 2, 6, 6]]),
    }
    sizes = dict(output_height=1, output_width=1, spatial_scale=0.5, sampling_ratio=2)
    for attributes, expected in [
        (dict(mode="avg"), [16.5, -16.5]),
        (dict(mode="max"), [22, -11]),
        (dict(mode="max", aligned=0), [27.5, -16.5]),
    ]:
        case = Case(tmp_path, mmcv("MMCVRoiAlign", inputs, {}, **sizes, **attributes), inputs)
        for flags in ([], ["--no-fuse"]):
            assert case.run(*flags)["y"].ravel().tolist() == expected


def test_mmcv_roi_align_rotated(tmp_path):
    ramp = np.float32(np.arange(4)[:, None] * 10 + np.arange(4))
    inputs = {"x": ramp[None, None], "r": np.float32([[0, 4, 4, 4, 2, np.pi / 2]])}
    sizes = dict(output_height=1, output_width=2, spatial_scale=0.5, sampling_ratio=1)
    for attributes, expected in [
        ({}, [21.5, 11.5]),
        (dict(clockwise=1), [11.5, 21.5]),
        (dict(aligned=0, clockwise=0), [27, 17]),
    ]:
        proto = mmcv("MMCVRoIAlignRotated", inputs, {}, **sizes, **attributes)
        assert_close(Case(tmp_path, proto, inputs).run()["y"].ravel(), np.float32(expected))


def test_mmcv_deformable_conv(tmp_path):
    _, inputs, expected = exported("deform_conv_batch_33.traced")
    stored = onnx.load(EXPORTS / "deform_conv_batch_33.traced.onnx").graph.initializer
    weights = {str(len(x.dims)): onnx.numpy_helper.to_array(x) for x in stored}
    window = dict(stride=[2, 1], padding=[1, 1], dilation=[1, 2], deform_groups=2, groups=1)
    proto = mmcv(
        "MMCVModulatedDeformConv2d", inputs, {"w": weights["4"], "b": weights["1"]}, **window
    )
    assert_close(np.maximum(Case(tmp_path, proto, inputs).run()["y"], 0), expected["out0"])


def test_constant_nodes(tmp_path):
    nodes = [
        node("Constant", "", "a", value_floats=[1.0, 2.0]),
        node("Constant", "", "b", value_float=3.0),
        node("Mul", "a,b"),
    ]
    for constant in nodes[:2]:
        del constant.input[:]
    assert Case(tmp_path, model(nodes, {}), {}).run()["y"].tolist() == [3, 6]


@pytest.mark.parametrize("device", ["ref", "cpu"])
def test_the_tanh_form_of_gelu_keeps_its_tail(device, tmp_path):
    inputs = {"x": np.float32([-8])}
    case = Case(tmp_path, model([node("Gelu", "x", approximate="tanh")], inputs, opset=20), inputs)
    np.testing.assert_allclose(case.run(device=device)["y"], -3.107783e-21, rtol=1e-4)
