"""What ordinary files hold: old opsets, any order, functions, ranges, scales and quantised ops."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import DEVICES, Case, assert_close, model, node, noise
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper
from onnxruntime import quantization

Arrays = dict[str, np.ndarray]
X = {"x": noise(2, 8, 6, 4)}


def onnx_runtime(proto: ModelProto, inputs: Arrays) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    results = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)
    return {port.name: it for port, it in zip(proto.graph.output, results, strict=True)}


def compare(
    folder: Path,
    proto: ModelProto,
    inputs: Arrays,
    tolerance: float = 1e-5,
    devices: Sequence[str] = DEVICES,
) -> None:
    expected = onnx_runtime(proto, inputs)
    for device in devices:
        got = Case(folder, proto, inputs).run(device=device)
        for name, result in expected.items():
            if result.dtype.kind == "f":
                assert_close(got[name], result, tolerance)
            else:
                np.testing.assert_array_equal(got[name], result, strict=True)


def size(axis: int, of: str = "x", to: int = TensorProto.INT64) -> list[NodeProto]:
    """Defines the scalar `x0`, `x1` and so on."""
    name = f"{of}{axis}"
    return [
        node("Shape", of, f"{name}_list", start=axis, end=axis + 1),
        node("Squeeze", f"{name}_list", f"{name}_whole"),
        node("Cast", f"{name}_whole", name, to=to),
    ]


EACH = {name: noise(8, 6, 4, seed=i) ** 2 + np.float32(0.1) for i, name in enumerate("sbmv")}
OLD = {
    "slice": (7, node("Slice", "x", starts=[1, -3], ends=[1000, -1], axes=[3, 1]), {}),
    "slice_without_axes": (9, node("Slice", "x", starts=[1], ends=[2]), {}),
    "upsample": (7, node("Upsample", "x", scales=[1.0, 1.0, 2.0, 1.7]), {}),
    "upsample_linear": (8, node("Upsample", "x", scales=[1.0, 1.0, 2.5, 3.0], mode="linear"), {}),
    "upsample_by_input": (9, node("Upsample", "x,s"), {"s": np.array([1, 1, 1.3, 2], "f4")}),
    "resize_both_ways": (10, node("Resize", "x,s"), {"s": np.array([1, 1, 0.7, 1.6], "f4")}),
    "pad": (7, node("Pad", "x", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.5), {}),
    "clip": (7, node("Clip", "x", min=0.0), {}),
    "squeeze": (7, node("Unsqueeze", "x", axes=[0, 3]), {}),
    "norm": (7, node("BatchNormalization", "x,s,s,s,s", spatial=1), {"s": noise(8) ** 2}),
    "norm_of_each_element": (8, node("BatchNormalization", "x,s,b,m,v", spatial=0), EACH),
    "dropout": (7, node("Dropout", "x", ratio=0.5), {}),
    "log_softmax": (7, node("LogSoftmax", "x", axis=2), {}),
    "image_scaler": (7, node("ImageScaler", "x", scale=0.5, bias=noise(8).tolist()), {}),
}


@pytest.mark.parametrize("name", OLD)
def test_an_old_form(name: str, tmp_path: Path) -> None:
    opset, old, weights = OLD[name]
    proto = model([old], X | weights, weights, opset, shapes={"x": ["n", 8, 6, 4]})
    proto.ir_version = 3  # In which weights are inputs too.
    compare(tmp_path, proto, X, devices=DEVICES if "resize" in name else ["ref"])


def test_the_newest_forms(tmp_path: Path) -> None:
    """ONNX Runtime does not have opset 29 yet."""
    x, w = X["x"], noise(3, 6)
    nodes = [
        node("Gemm", "x,w,b", "product", transA=1, transB=1),
        node("Mod", "x,d", "rest"),
        node("SpaceToDepth", "x", "blocks", blocksize=2, mode="CRD"),
    ]
    weights = {"w": w, "b": noise(3), "d": np.array([0.3, -0.3, np.inf, 5], "f4")}
    case = Case(tmp_path, model(nodes, X, weights, 29, ["product", "rest", "blocks"]), X)
    got = case.run(device="ref")
    assert_close(got["product"], x.swapaxes(2, 3) @ w.T + weights["b"])
    np.testing.assert_array_equal(got["rest"], np.mod(x, weights["d"]))
    blocks = x.reshape(2, 8, 3, 2, 2, 2).transpose(0, 1, 3, 5, 2, 4)
    np.testing.assert_array_equal(got["blocks"], blocks.reshape(2, 32, 3, 2))


def branch(nodes: list[NodeProto], output: str) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
    return helper.make_graph(nodes, output, [], [result])


def test_nodes_in_any_order(tmp_path: Path) -> None:
    inner = branch([node("Add", "n,b", "sum"), node("Neg", "a", "n")], "sum")
    nodes = [
        node("Mul", "chosen,a"),
        node("If", "yes", "chosen", then_branch=inner, else_branch=inner),
        node("Exp", "a", "b"),
        node("Tanh", "x", "a"),
    ]
    a = np.tanh(X["x"])
    case = Case(tmp_path, model(nodes, X, {"yes": np.array(True)}), X)
    assert_close(case.run(device="ref")["y"], (np.exp(a) - a) * a)


def test_a_cycle_is_refused(tmp_path: Path) -> None:
    nodes = [node("Add", "x,b", "a", name="first"), node("Neg", "a", "b"), node("Neg", "a")]
    assert 'cycle: Add node "first"' in Case(tmp_path, model(nodes, X), X).refusal()


def function(
    name: str, inputs: str, outputs: str, nodes: list[NodeProto], opset: int = 17, **more: Any
) -> onnx.FunctionProto:
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function(
        "local", name, inputs.split(","), outputs.split(","), nodes, imports, **more
    )


def call(name: str, inputs: str, outputs: str = "y", **attributes: Any) -> NodeProto:
    return helper.make_node(
        name, inputs.split(","), outputs.split(","), domain="local", **attributes
    )


def referring(proto: NodeProto, name: str, to: str) -> NodeProto:
    proto.attribute.add(name=name, ref_attr_name=to, type=AttributeProto.FLOAT)
    return proto


def with_functions(proto: ModelProto, *functions: onnx.FunctionProto) -> ModelProto:
    proto.functions.extend(functions)
    proto.opset_import.add(domain="local", version=1)
    return proto


def test_local_functions(tmp_path: Path) -> None:
    leak = function(
        "Leak",
        "x,top",
        "y",
        [referring(node("LeakyRelu", "x", "t"), "alpha", "slope"), node("Clip", "t,,top")],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    inner = branch([referring(node("Elu", "t", "u"), "alpha", "rate")], "u")
    block = function(
        "Block",
        "x,yes",
        "y,t",
        [
            referring(call("Leak", "x", "t"), "slope", "rate"),
            node("If", "yes", then_branch=inner, else_branch=inner),
        ],
        attributes=["rate"],
    )
    nodes = [
        call("Block", "x,yes", "t,Leak/t", rate=0.25),  # The names that inlining would choose.
        call("Leak", "t,top", "a"),
        call("Block", "a,yes", "b,c", rate=2.0),
        node("Sum", "b,c,Leak/t"),
    ]
    weights = {"yes": np.array(True), "top": np.array(0.75, "f4")}
    compare(tmp_path, with_functions(model(nodes, X, weights), block, leak), X)


def test_a_function_has_its_own_opset(tmp_path: Path) -> None:
    old = function("Old", "x", "y,x", [node("Softmax", "x", axis=2)], opset=11)
    nodes = [call("Old", "x", "a,same"), node("Softmax", "same", "b", axis=2), node("Sub", "a,b")]
    e = np.exp(X["x"])
    got = Case(tmp_path, with_functions(model(nodes, X), old), X).run(device="ref")["y"]
    assert_close(got, e / e.sum((2, 3), keepdims=True) - e / e.sum(2, keepdims=True))


def test_functions_that_never_end_are_refused(tmp_path: Path) -> None:
    circle = [function(a, "x", "y", [call(b, "x")]) for a, b in [("F0", "F1"), ("F1", "F0")]]
    doubling = [
        function(f"F{i}", "x", "y", [call(f"F{i + 1}", "x", "t"), call(f"F{i + 1}", "t")])
        for i in range(40)
    ]
    deep = [function(f"F{i}", "x", "y", [call(f"F{i + 1}", "x")]) for i in range(200)]
    for functions, reason in [(circle, "calls itself"), (doubling, "250000"), (deep, "100 deep")]:
        proto = with_functions(model([call("F0", "x")], X), *functions)
        assert reason in Case(tmp_path, proto, X).refusal()


RANGES = {
    "i8": [(0, "x1", 1), ("x1", -3, -2), ("x0", "x1", 3), (1, 50, "x0"), ("x0", 5000, 1)],
    "f4": [(0, "x1", 1), (0.5, "x1", 1), (0, "x1", 0.7), ("x1", 0.1, -0.3), (0, 1, "inverse")],
}


@pytest.mark.parametrize("dtype", RANGES)
def test_ranges_of_symbolic_length(dtype: str, tmp_path: Path) -> None:
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [*size(0, to=to), *size(1, to=to), node("Div", "1,x1", "inverse")]
    numbers = {str(it): it for row in RANGES[dtype] for it in row if not isinstance(it, str)}
    outputs = [f"y{i}" for i in range(len(RANGES[dtype]))]
    for row, output in zip(RANGES[dtype], outputs, strict=True):
        nodes.append(node("Range", ",".join(map(str, row)), output))
    weights = {name: np.array(it, dtype) for name, it in numbers.items()}
    proto = model(nodes, {"x": noise(1, 1)}, weights, 17, outputs, {"x": ["n", "m"]})
    for shape in [(2, 41), (9, 7)]:
        compare(tmp_path, proto, {"x": noise(*shape)})


def test_a_grid_costs_no_kernel(tmp_path: Path) -> None:
    nodes = [
        *size(0, to=TensorProto.FLOAT),
        *size(1, "z", TensorProto.FLOAT),
        node("Range", "zero,x0,one", "down"),
        node("Range", "zero,z1,one", "across"),
        node("Unsqueeze", "down,last", "rows"),
        node("Mul", "x,rows", "scaled"),
        node("Add", "scaled,across"),
    ]
    weights = {"zero": np.array(0, "f4"), "one": np.array(1, "f4"), "last": np.array([1])}
    inputs = {"x": noise(5, 19), "z": noise(1, 19)}
    proto = model(nodes, inputs, weights, shapes={"x": ["h", "w"], "z": [1, "v"]})
    compare(tmp_path, proto, inputs)
    assert len(Case(tmp_path, proto, inputs).kernels()) == 1
    compare(tmp_path, proto, inputs | {"z": noise(1, 1)})  # That range now broadcasts.


@pytest.mark.parametrize(
    ("opset", "how"),
    [
        (9, {}),
        (10, {}),
        (10, {"mode": "linear"}),
        (13, {}),
        (13, {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}),
    ],
)
def test_resize_by_computed_scales(opset: int, how: Arrays, tmp_path: Path) -> None:
    nodes = [node("Shape", it, f"{it}_shape") for it in "xz"]
    nodes += [node("Cast", f"{it}_shape", f"{it}_sizes", to=TensorProto.FLOAT) for it in "xz"]
    nodes.append(node("Div", "z_sizes,x_sizes", "s"))
    nodes.append(
        node("Upsample" if opset < 10 else "Resize", "x,s" if opset < 11 else "x,,s", **how)
    )
    shapes = {"x": [1, 2, "h", "w"], "z": [1, 2, "rows", "columns"]}
    proto = model(nodes, {"x": X["x"], "z": X["x"]}, {}, opset, shapes=shapes)
    # In fp32, 11 * (13 / 11) is under 13, and the positions of 14 to 46 fall short of some ties.
    for given, wanted in [((11, 14), (13, 46)), ((26, 5), (11 if opset > 9 else 26, 9))]:
        compare(tmp_path, proto, {"x": noise(1, 2, *given), "z": noise(1, 2, *wanted)})


def test_sines_powers_and_remainders_at_every_magnitude(tmp_path: Path) -> None:
    sizes = [
        0,
        0.5,
        1,
        2,
        3,
        np.inf,
        np.nan,
        1e-42,
        16367173 * 2.0**72,
        *np.geomspace(1e-38, 3e38, 39),
    ]
    sizes += [*np.pi / 2 * np.arange(1, 12), *np.linspace(0.9, 30, 20)]
    x = np.array([*sizes, *np.negative(sizes)], "f4")
    inputs = {"x": x, "z": x[:, None]}
    nodes = [node("Sin", "x", "sin"), node("Cos", "x", "cos"), node("Pow", "x,z", "power")]
    nodes.append(node("Mod", "x,z", "fmod", fmod=1))
    case = Case(tmp_path, model(nodes, inputs, outputs=["sin", "cos", "power", "fmod"]), inputs)
    for device in DEVICES:
        for name, got in case.run(device=device).items():
            operands = [it.astype("f8") for it in inputs.values()][: got.ndim]
            with np.errstate(all="ignore"):
                expected = getattr(np, name)(*operands).astype("f4")
            exact = name == "fmod"
            np.testing.assert_allclose(got, expected, 0 if exact else 2.4e-7, 0 if exact else 2e-45)
            assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all(), (device, name)
            if name == "power":
                assert got[4, 3:5].tolist() == [8, 27]


def test_integers_are_reduced_and_raised_exactly(tmp_path: Path) -> None:
    x = np.random.default_rng(0).integers(-(2**55), 2**55, (3, 4, 5))
    nodes = [node(f"Reduce{it}", "x,axes", it, keepdims=0) for it in ("Sum", "Max", "Min")]
    nodes.append(node("Pow", "x,five", "power"))
    weights = {"axes": np.array([0, 2]), "five": np.array(5)}
    outputs = ["Sum", "Max", "Min", "power"]
    proto = model(nodes, {"x": x}, weights, 18, outputs, {"x": ["n", 4, 5]})
    least, most = np.iinfo("i8").min, np.iinfo("i8").max
    for device in DEVICES:
        for part in x, x[:0]:
            got = Case(tmp_path, proto, {"x": part}).run(device=device)
            np.testing.assert_array_equal(got["Sum"], part.sum((0, 2)))
            np.testing.assert_array_equal(got["Max"], part.max((0, 2), initial=least))
            np.testing.assert_array_equal(got["Min"], part.min((0, 2), initial=most))
            np.testing.assert_array_equal(got["power"], part**5)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_of_sizes_is_reduced_at_import(op: str, axis: int, tmp_path: Path) -> None:
    """detectron2 finds the size of its batch so."""
    nodes = [
        node("Shape", "x", "sizes"),
        node("Reshape", "sizes,square", "table"),
        node(op, "table", "shape", axes=[axis], keepdims=0),
        node("Expand", "one,shape"),
    ]
    weights = {"square": np.array([2, 2]), "one": np.array(1, "f4")}
    proto = model(nodes, X, weights, 11, shapes={"x": ["n", "c", "h", "w"]})
    compare(tmp_path, proto, X, devices=["ref"])


EQUATIONS = {
    "bchw,bkc->bkhw": [(2, 8, 3, 4), (2, 5, 8)],
    "bmchw,bnmc->bmhwn": [(2, 2, 4, 3, 5), (1, 6, 2, 4)],
    "...ij, ...jK": [(3, 1, 2, 4), (5, 4, 6)],
    "i,j,kj->ji": [(3,), (4,), (5, 4)],
    "ij,ij->": [(3, 1), (3, 4)],
    "ijk->ki": [(2, 3, 4)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation: str, tmp_path: Path) -> None:
    inputs = {f"x{i}": noise(*shape) for i, shape in enumerate(EQUATIONS[equation])}
    case = Case(
        tmp_path, model([node("Einsum", ",".join(inputs), equation=equation)], inputs), inputs
    )
    for device in DEVICES if equation.startswith("bchw") else ["ref"]:
        assert_close(case.run(device=device)["y"], np.einsum(equation, *inputs.values()))


def test_windows_along_one_axis(tmp_path: Path) -> None:
    nodes = [
        node("Conv", "x,w,b", "c", pads=[2, 1], dilations=[2], kernel_shape=[3]),
        node("MaxPool", "c", "m", kernel_shape=[2], strides=[2], ceil_mode=1),
        node("ConvTranspose", "m,w", "t", strides=[2], output_padding=[1]),
        node("AveragePool", "t", kernel_shape=[3], auto_pad="SAME_LOWER"),
    ]
    inputs, weights = {"x": noise(2, 4, 12)}, {"w": noise(4, 4, 3), "b": noise(4)}
    compare(tmp_path, model(nodes, inputs, weights, shapes={"x": [2, 4, "n"]}), inputs)


def test_blocks_of_a_symbolic_map(tmp_path: Path) -> None:
    nodes = [
        node("SpaceToDepth", "x", "deep", blocksize=2),
        node("DepthToSpace", "deep", blocksize=4, mode="CRD"),
    ]
    proto = model(nodes, X, shapes={"x": ["n", 8, "h", "w"]})
    assert "must be" in Case(tmp_path, proto, {"x": noise(2, 8, 5, 4)}).refusal()
    compare(tmp_path, proto, X, 0)


def test_pixels_are_not_interpolated(tmp_path: Path) -> None:
    inputs, weights = {"x": np.ones((1, 1, 2, 2), "u1")}, {"s": np.array([1, 1, 3, 3], "f4")}
    proto = model([node("Resize", "x,,s", mode="linear")], inputs, weights)
    assert "interpolates" in Case(tmp_path, proto, inputs).refusal()


class Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.batches = iter([X])

    def get_next(self) -> Arrays | None:
        return next(self.batches, None)


def quantisable(folder: Path) -> Path:
    nodes = [
        node("Conv", "x,w,b", "c", pads=[1, 1, 1, 1]),
        node("LeakyRelu", "c", "leaky", alpha=0.2),
        node("Sigmoid", "c", "gate"),
        node("Mul", "leaky,gate", "gated"),
        node("Add", "gated,x", "sum"),
        node("Concat", "sum,leaky", "both", axis=1),
        node("MaxPool", "both", "peaks", kernel_shape=[2, 2], strides=[2, 2]),
        node("Resize", "peaks,,twice", "large", mode="linear"),
        node("AveragePool", "large", "small", kernel_shape=[2, 2], strides=[2, 2]),
        node("MatMul", "small,m", "mixed"),
        node("GlobalAveragePool", "mixed", "mean"),
        node("Flatten", "mean", "flat"),
        node("Gemm", "flat,g,b", "logits", transB=1),
        node("Softmax", "logits"),
    ]
    weights = {"w": noise(8, 8, 3, 3) / 8, "b": noise(8), "m": noise(2, 3), "g": noise(8, 16)}
    weights["twice"] = np.array([1, 1, 2, 2], "f4")
    proto = model(nodes, X, weights, outputs=["y", "mixed"])
    onnx.save(onnx.shape_inference.infer_shapes(proto), folder / "floats.onnx")
    return folder / "floats.onnx"


@pytest.mark.parametrize("signed", [False, True])
def test_what_the_static_quantiser_writes(signed: bool, tmp_path: Path) -> None:
    kind = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
    quantization.quantize_static(
        quantisable(tmp_path),
        tmp_path / "quantised.onnx",
        Calibration(),
        quantization.QuantFormat.QOperator,
        per_channel=signed,
        reduce_range=True,  # Or ONNX Runtime's AVX2 kernels saturate.
        activation_type=kind,
        weight_type=kind,
    )
    proto = onnx.load(tmp_path / "quantised.onnx")
    assert len({it.op_type for it in proto.graph.node if it.domain == "com.microsoft"}) == 9
    compare(tmp_path, proto, X, 0.01, DEVICES if signed else ["ref"])


def test_what_the_dynamic_quantiser_writes(tmp_path: Path) -> None:
    kind = quantization.QuantType.QUInt8
    quantization.quantize_dynamic(quantisable(tmp_path), tmp_path / "q.onnx", weight_type=kind)
    proto = onnx.load(tmp_path / "q.onnx")
    assert {"ConvInteger", "MatMulInteger"} <= {it.op_type for it in proto.graph.node}
    compare(tmp_path, proto, X, 1e-4)
