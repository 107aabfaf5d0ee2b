"""Where an importer easily strays from the operators' text: roundings, ties, scopes and types."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import DEVICES, Case, assert_close, detfuse, model, node, noise
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from test_onnx_ops import CASES

HALF = Fraction(1, 2)
POSITIONS = {
    "asymmetric": lambda x, scale, n, out: x / scale,
    "half_pixel": lambda x, scale, n, out: (x + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda x, scale, n, out: (x + HALF) / scale - HALF if out > 1 else 0,
    "tf_half_pixel_for_nn": lambda x, scale, n, out: (x + HALF) / scale,
    "align_corners": lambda x, scale, n, out: Fraction(x * (n - 1), max(out - 1, 1)),
    "half_pixel_symmetric": lambda x, scale, n, out: (
        n * HALF * (1 - out / (scale * n)) + (x + HALF) / scale - HALF
    ),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}


def onnx_runtime(proto, inputs):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def nearest(coordinates, rounding, inputs, output="y"):
    how = dict(coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    return node("Resize", inputs, output, **how)


@pytest.mark.parametrize("symbolic", [False, True])
def test_nearest_ties_are_exact(symbolic, tmp_path):
    """Each of these lengths and targets has ties that fp32 breaks the wrong way."""
    targets = [(14, 19), (26, 11), (14, 46), (22, 82), (28, 18), (9, 1), (40, 0.7), (60, 0.3)]
    inputs = {f"x{n}": np.arange(n, dtype="f4") for n, _ in targets}
    weights = {
        f"t{i}": np.array([target], "i8" if isinstance(target, int) else "f4")
        for i, (_, target) in enumerate(targets)
    }
    rules = [it for it in itertools.product(POSITIONS, ROUNDINGS) if it != ("asymmetric", "floor")]
    nodes, expected = [], {}
    for (i, (n, target)), rule in itertools.product(enumerate(targets), rules):
        sized, name = isinstance(target, int), f"y{len(nodes)}"
        nodes.append(nearest(*rule, f"x{n},,{',' * sized}t{i}", name))
        scale = Fraction(target, n) if sized else Fraction(float(np.float32(target)))
        out = target if sized else int(np.float32(n) * np.float32(target))
        positions = [POSITIONS[rule[0]](x, scale, n, out) for x in range(out)]
        expected[name] = [min(max(ROUNDINGS[rule[1]](it), 0), n - 1) for it in positions]
    shapes = {name: [f"{name}_length"] for name in inputs} if symbolic else None
    # Kernels take longer to compile, so they get a seventh of the cases, with every rule.
    for device in DEVICES:
        outputs = list(expected)[:: 1 if device == "ref" else 7]
        folder = tmp_path / device
        folder.mkdir()
        got = Case(folder, model(nodes, inputs, weights, 19, outputs, shapes), inputs)
        assert {name: it.tolist() for name, it in got.run(device=device).items()} == {
            name: expected[name] for name in outputs
        }


@pytest.mark.parametrize("opset", [10, 13])
def test_nearest_as_pytorch_exports_it_matches_onnxruntime(opset, tmp_path):
    inputs = {"x": noise(1, 1, 40, 60)}
    weights = {"s": np.float32([1, 1, 0.7, 0.6])}
    resize = node("Resize", "x,s") if opset == 10 else nearest("asymmetric", "floor", "x,,s")
    proto = model([resize], inputs, weights, opset)
    for device in DEVICES:
        got = Case(tmp_path, proto, inputs).run(device=device)["y"]
        assert_close(got, onnx_runtime(proto, inputs)[0], 0)


def test_a_symbol_is_scaled_in_float32(tmp_path):
    factors = np.float32([0.65, 0.7, 1 / 3, 2 / 3, 1.1, 0.123, 1.5, 7, 1 / 49, 0.2, math.pi])
    nodes = [node("Shape", "x", "n"), node("Cast", "n", "f", to=TensorProto.FLOAT)]
    weights = {f"k{i}": factor[None] for i, factor in enumerate(factors)}
    ways = list(itertools.product(weights, ["Mul", "Div"], ["Floor", "Ceil", "Identity"]))
    for i, (factor, op, rounding) in enumerate(ways):
        nodes += [
            node(op, f"f,{factor}", f"a{i}"),
            node(rounding, f"a{i}", f"b{i}"),
            node("Cast", f"b{i}", f"c{i}", to=TensorProto.INT64),
            node("ConstantOfShape", f"c{i}", f"y{i}"),
        ]
    nodes += [node("Resize", f"x,,{factor}", f"r{factor}") for factor in weights]
    outputs = [f"y{i}" for i in range(len(ways))] + [f"r{factor}" for factor in weights]
    for length in (3, 10, 49, 110, 180, 1000):
        inputs = {"x": noise(length)}
        proto = model(nodes, inputs, weights, 13, outputs, {"x": ["w"]})
        got = Case(tmp_path, proto, inputs).run(device="ref")
        for i, (factor, op, rounding) in enumerate(ways):
            scaled = (np.multiply if op == "Mul" else np.divide)(length, weights[factor][0])
            assert len(got[f"y{i}"]) == (math.ceil if rounding == "Ceil" else math.floor)(scaled)
        for factor, (value,) in weights.items():
            assert len(got[f"r{factor}"]) == math.floor(np.float32(length) * value)


def test_a_scaled_symbol_survives_the_text_and_an_artifact(tmp_path):
    inputs = {"x": noise(1, 2, 3, 180)}
    weights = {"s": np.float32([1, 1, 2, 0.65])}
    proto = model([node("Resize", "x,,s")], inputs, weights, shapes={"x": [1, 2, "h", "w"]})
    case, text = Case(tmp_path, proto, inputs), tmp_path / "m.dfir"
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    assert expected.shape == (1, 2, 6, 116)
    detfuse("opt", case.model, "-o", text)
    assert "[1,2,2*h,fmul(w,0.65)]" in text.read_text()
    detfuse("compile", text, "--arch=sm_80", "-o", tmp_path / "built")
    (artifact,) = (tmp_path / "built").glob("*.dfa")
    for file, device in [*((text, it) for it in DEVICES), (artifact, "sim")]:
        assert_close(Case(tmp_path, file, inputs).run(device=device)["y"], expected, 0)


def test_batch_norm_with_statistics_as_outputs_is_in_training_mode(tmp_path):
    inputs, weights = {"x": noise(2, 3, 4)}, {name: np.ones(3, "f4") for name in "sbmv"}
    training = helper.make_node("BatchNormalization", list("xsbmv"), ["y", "m2", "v2", "m3", "v3"])
    said = Case(tmp_path, model([training], inputs, weights, 12), inputs).refusal()
    assert "training mode" in said
    training.output[1:] = [""] * 4
    got = Case(tmp_path, model([training], inputs, weights, 12), inputs).run(device="ref")
    assert_close(got["y"], inputs["x"])


def branch(*nodes, **weights):
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    stored = [numpy_helper.from_array(np.float32(x), name) for name, x in weights.items()]
    return helper.make_graph(nodes, "branch", [], [result], stored)


def test_a_branchs_names_are_its_own(tmp_path):
    inputs = {"x": np.float32([1, -2, 3])}
    other = branch(node("Neg", "x", "t"))
    inner = node("If", "c", "t", then_branch=branch(node("Mul", "x,k", "t")), else_branch=other)
    taken = branch(inner, node("Add", "t,k", "a"), k=10)
    nodes = [
        node("Mul", "x,k", "before"),
        node("If", "c", "a", then_branch=taken, else_branch=other),
        node("Add", "a,k", "t"),
        node("Add", "t,before"),
    ]
    weights = {"c": np.array(True), "k": np.array(2, "f4")}
    case = Case(tmp_path, model(nodes, inputs, weights), inputs)
    assert case.run(device="ref")["y"].tolist() == (12 * inputs["x"] + 12).tolist()

    leaky = model([nodes[1], node("Relu", "t")], inputs, weights)
    (tmp_path / "leaky").mkdir()
    assert '"t" is no input' in Case(tmp_path / "leaky", leaky, inputs).refusal()


def test_a_cut_does_not_reach_into_a_branch(tmp_path):
    inputs = {"x": np.float32([1, -2, 3]), "t": np.float32([10, 20, 30])}
    taken = branch(node("Relu", "x", "t"), node("Neg", "t", "u"))
    nodes = [
        node("If", "c", "a", then_branch=taken, else_branch=taken),
        node("Abs", "x", "t"),
        node("Add", "a,t"),
    ]
    proto = model(nodes, {"x": inputs["x"]}, {"c": np.array(True)})
    assert Case(tmp_path, proto, inputs).run("--from=t", device="ref")["y"].tolist() == [9, 20, 27]


def halves(**arrays):
    return {name: np.array(values, "f2") for name, values in arrays.items()}


# On the way, each of these passes fp16's range or needs more than its digits.
ROUNDED_ONCE = {
    "pow_-2": (node("Pow", "x,k"), halves(x=[300, 1000]), halves(k=-2), [300**-2, 1e-6]),
    "pow_-3": (node("Pow", "x,k"), halves(x=[50, -100]), halves(k=-3), [8e-6, -1e-6]),
    "pow_-0.5": (node("Pow", "x,k"), halves(x=[-0.0, 7]), halves(k=-0.5), [np.inf, 7**-0.5]),
    "sum": (node("Sum", "x,x,k"), halves(x=[4e4, 1024]), halves(k=[-4e4, 1]), [4e4, 2049]),
    "gemm_alpha": (
        node("Gemm", "x,k", alpha=1 / 16),
        halves(x=[[256, 256]]),
        halves(k=[[256], [256]]),
        [[8192]],
    ),
    "gemm_beta": (
        node("Gemm", "x,k,b", beta=-4.0),
        halves(x=[[256, 256]]),
        halves(k=[[256], [256]], b=[30720]),
        [[8192]],
    ),
    "conv": (
        node("Conv", "x,k,b"),
        halves(x=[[[[256]], [[64]]]]),
        halves(k=[[[[256]], [[128]]]], b=[-65504]),
        [[[[8224]]]],
    ),
    "instance_norm": (
        node("InstanceNormalization", "x,k,b", epsilon=0.0),
        halves(x=[[[0, 0, 0, 0, 5]]]),
        halves(k=[40000], b=[-30000]),
        [[[-50000] * 4 + [50000]]],
    ),
}


@pytest.mark.parametrize("name", ROUNDED_ONCE)
def test_an_operator_on_fp16_rounds_once(name, tmp_path):
    operator, inputs, weights, expected = ROUNDED_ONCE[name]
    case = Case(tmp_path, model([operator], inputs, weights), inputs)
    for device in DEVICES:
        np.testing.assert_array_equal(case.run(device=device)["y"], np.array(expected, "f2"))


@pytest.mark.parametrize(
    "opset, data, scale, precision, divides_in",
    [
        (23, "f2", "f2", 0, "f2"),
        (23, "f4", "f2", 0, "f2"),
        (23, "f2", "f4", 0, "f4"),
        (23, "f2", "f2", TensorProto.FLOAT, "f4"),
        (24, "f4", "f4", TensorProto.FLOAT16, "f2"),
        (21, "f2", "f2", None, "f4"),
    ],
)
def test_the_quantiser_divides_in_the_stated_type(
    opset, data, scale, precision, divides_in, tmp_path
):
    inputs = {"x": np.linspace(-13, 13, 2000).astype(data)}
    weights = {"s": np.array(0.1, scale)}
    quantise = node("QuantizeLinear", "x,s", output_dtype=TensorProto.INT8, precision=precision)
    case = Case(tmp_path, model([quantise], inputs, weights, opset), inputs)
    results = {
        it: np.rint(inputs["x"].astype(it) / weights["s"].astype(it)).clip(-128, 127).astype("i1")
        for it in ("f2", "f4")
    }
    assert (results["f2"] != results["f4"]).any()
    for device in DEVICES:
        assert_close(case.run(device=device)["y"], results[divides_in], 0)


def test_every_default_attribute_is_read(tmp_path):
    """ONNX Runtime fills them in before a provider sees a node."""
    for name, (nodes, inputs, weights, opset) in CASES.items():
        newer = [it.op_type for it in nodes] == ["QuantizeLinear", "DequantizeLinear"]
        for version in (opset, 21, 24) if newer else (opset,):
            proto = model(nodes, inputs, {k: np.asarray(x) for k, x in weights.items()}, version)
            for it in proto.graph.node:
                given = {attribute.name for attribute in it.attribute}
                for key, known in onnx.defs.get_schema(it.op_type, version).attributes.items():
                    if known.default_value.name and key not in given:
                        it.attribute.append(known.default_value)
            onnx.save(proto, tmp_path / f"{name}.onnx")
            detfuse("opt", tmp_path / f"{name}.onnx")


@pytest.mark.parametrize("modulated", [False, True])
def test_mmdeploys_deformable_padding(modulated, tmp_path):
    inputs = {"x": noise(1, 2, 4, 4), "o": noise(1, 18, 4, 6), "m": noise(1, 9, 4, 6)}
    weights = {"w": noise(2, 2, 3, 3)}
    standard = node("DeformConv", "x,w,o,,m" if modulated else "x,w,o", pads=[1, 2, 1, 2])
    (expected,) = ReferenceEvaluator(model([standard], inputs, weights, 19)).run(None, inputs)
    op = ("MMCVModulatedDeformConv2d", "x,o,m,w") if modulated else ("MMCVDeformConv2d", "x,o,w")
    window = dict(stride=[1, 1], dilation=[1, 1], groups=1, deform_groups=1)
    theirs = node(*op, domain="mmdeploy", padding=[1, 2] if modulated else [1, 1, 2, 2], **window)
    got = Case(tmp_path, model([theirs], inputs, weights), inputs).run(device="ref")
    assert_close(got["y"], expected)


@pytest.mark.parametrize("aligned, mode", [(0, "output_half_pixel"), (1, "half_pixel")])
def test_mmdeploys_roi_align(aligned, mode, tmp_path):
    inputs = {"x": noise(1, 2, 8, 8), "r": np.float32([[1, 2, 6, 5]]), "i": np.int64([0])}
    standard = node("RoiAlign", "x,r,i", coordinate_transformation_mode=mode)
    theirs = model([node("RoiAlign", "x,r,i", aligned=aligned)], inputs)
    (expected,) = onnx_runtime(model([standard], inputs), inputs)
    assert_close(Case(tmp_path, theirs, inputs).run(device="ref")["y"], expected)


def test_float64_constants_are_computed_in_float64_and_then_cast(tmp_path):
    inputs = {"x": noise(2, 70)}
    listed = helper.make_tensor("listed", TensorProto.DOUBLE, [2], [1e-60, 3e-60])
    tenth = numpy_helper.from_array(np.array([0.1]))
    nodes = [
        helper.make_node("Constant", [], ["tiny"], value=listed),
        constant("huge", 1e60),
        node("Mul", "tiny,huge", "pair"),
        node("Unsqueeze", "pair,last", "column"),
        node("Shape", "x", "shape"),
        node("Gather", "shape,last", "width"),
        node("Cast", "width", "real", to=TensorProto.DOUBLE),
        node("Sqrt", "real", "root"),
        node("ConstantOfShape", "shape", "tenths", value=tenth),
        node("Add", "tenths,row", "rows"),
        node("Div", "rows,root", "scaled"),
        node("Sub", "scaled,column", "offsets"),
        node("CastLike", "offsets,x", "narrow"),
        node("Pow", "x,two", "squares"),
        node("Add", "squares,narrow"),
        node("Cast", "odd", "whole", to=TensorProto.INT64),
    ]
    weights = {
        "last": np.int64([1]),
        "row": np.linspace(0, 1, 70),
        "two": np.array(2.0),
        "odd": np.array([2.0**40 + 1.5, -1 + 1e-12]),
    }
    proto = model(nodes, inputs, weights, outputs=["y", "whole"])
    got = Case(tmp_path, proto, inputs).run(device="ref")
    assert_close(got["y"], onnx_runtime(proto, inputs)[0], 1e-6)
    assert got["whole"].tolist() == [2**40 + 1, 0]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Identity", "k")],
        [node("Cast", "x", "wide", to=TensorProto.DOUBLE), node("Cast", "wide", to=1)],
        [node("Tanh", "k", "wide"), node("Cast", "wide", to=1)],
        [node("Less", "k,k")],
    ],
)
def test_any_other_float64_is_refused(nodes, tmp_path):
    inputs = {"x": noise(2)}
    proto = model(nodes, inputs, {"k": np.float64([1, 2])})
    assert "float64" in Case(tmp_path, proto, inputs).refusal()


def test_an_ort_file_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    proto = model([node("Relu", "x")], {"x": noise(2)})
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    assert "ORT format" in Case(tmp_path, tmp_path / "model.ort", {}).refusal()
