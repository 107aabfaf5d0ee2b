"""Only what is safe is narrowed, the user can keep more, and `--check` tells what to keep."""

import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import DEVICE, DEVICES, Case, assert_close, detfuse, model, node, noise
from onnx.reference import ReferenceEvaluator

WEIGHTS = {
    "w": noise(8, 8, 1, 1) / 8,
    "blur": np.full((8, 1, 3, 1), 1 / 3, np.float32),
    "channels": np.array([1]),
    "sides": np.array([2, 3]),
    **{name: np.float32(it) for name, it in [("eps", 1e-5), ("one", 1), ("six", 6), ("k", 0.03)]},
    "zero": np.float32(0),
    "limit": np.float32(600),
    "faint": np.float32(1e-6),
    "three": np.float32(3),
}
WINDOW = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
ATTRIBUTES = {
    "ReduceMean": {"axes": [1]},
    "ReduceMax": {"axes": [1]},
    "AveragePool": WINDOW,
    "MaxPool": WINDOW,
    "Blur": {"group": 8, "pads": [1, 0, 1, 0]},
    "Cast": {"to": onnx.TensorProto.FLOAT16},
    "CastBack": {"to": onnx.TensorProto.FLOAT},
}


def nodes_of(text):
    """Of steps such as "q=Mul(c,c)". Each node has the name of its result."""
    nodes = []
    for step in text.split():
        name, op, operands = step[:-1].replace("(", "=").split("=")
        attributes = ATTRIBUTES.get(op, {})
        op = op.replace("Blur", "Conv").removesuffix("Back")
        nodes.append(node(op, operands, name, name=name, **attributes))
    return nodes


def case_of(folder, text, x, dtype=np.float32, **weights):
    """With what ONNX's reference gives for the same numbers in fp32."""

    def in_type(kind):
        arrays = {
            name: it.astype(dtype).astype(kind) if it.dtype.kind == "f" else it
            for name, it in (WEIGHTS | weights | {"x": x}).items()
        }
        inputs = {"x": arrays.pop("x")}
        return model(nodes_of(text), inputs, arrays), inputs

    exact, inputs = in_type(np.float32)
    return Case(folder, *in_type(dtype)), ReferenceEvaluator(exact).run(None, inputs)[0]


# The map `c` reaches about 1000.
X = noise(1, 8, 16, 16) * 700
L2_NORM = "q=Mul(c,c) s=ReduceSum(q,channels) n=Sqrt(s) y=Div(c,n)"
UNSAFE = {
    "layer_norm": "m=ReduceMean(c) d=Sub(c,m) q=Mul(d,d) v=ReduceMean(q) n=Sqrt(v) y=Div(d,n)",
    "l2_norm": L2_NORM,
    "lp_pool": "q=Mul(c,c) s=AveragePool(q) y=Sqrt(s)",
    "clamped_square": "b=Clip(c,zero,limit) q=Mul(b,b) s=AveragePool(q) y=Sqrt(s)",
    "faint_square": "a=Mul(c,faint) b=Clip(a,zero,six) q=Mul(b,b) s=AveragePool(q) y=Sqrt(s)",
    "gem_pool": "r=Relu(c) q=Pow(r,three) y=GlobalAveragePool(q)",
    "norm_by_conv": "q=Mul(c,c) a=Abs(w) s=Conv(q,a) n=Sqrt(s) y=Div(c,n)",
    "separable_blur": "q=Mul(c,c) a=Blur(q,blur) b=Blur(a,blur) y=Sqrt(b)",
    "product": "p=Mul(c,x) y=Conv(p,w)",
    "exponential": "a=Mul(c,k) e=Exp(a) s=ReduceMean(e) y=Div(e,s)",
    "reciprocal": "s=Sigmoid(c) a=Mul(s,eps) b=Add(a,eps) r=Reciprocal(b) y=MaxPool(r)",
    "sum": "a=Abs(x) s=ReduceSum(a,sides) y=Conv(s,w)",
}


@pytest.mark.parametrize("steps", UNSAFE.values(), ids=UNSAFE)
def test_what_outgrows_its_map_stays_in_fp32(steps, tmp_path):
    case, expected = case_of(tmp_path, "c=Conv(x,w) " + steps, X)
    assert_close(case.run("--precision=fp16")["y"], expected, 1e-2)


def test_a_variance_keeps_its_digits_in_bf16(tmp_path):
    steps = "q=Mul(x,x) a=GlobalAveragePool(q) m=GlobalAveragePool(x) b=Mul(m,m) y=Sub(a,b)"
    case, expected = case_of(tmp_path, steps, np.round(noise(1, 8, 4, 4)) + 100)
    assert_close(case.run("--precision=bf16")["y"], expected, 1e-2)


@pytest.mark.parametrize("scale", [1e-8, 1e7])
def test_weights_out_of_range_stay_in_fp32(scale, tmp_path):
    steps = "s=Conv(x,w) c=Conv(x,far) r=Relu(c) b=Conv(r,back) y=Add(b,s)"
    weights = {"far": WEIGHTS["w"] * scale, "back": WEIGHTS["w"] * 8 / scale}
    case, expected = case_of(tmp_path, steps, X / 700, **weights)
    assert_close(case.run("--precision=fp16")["y"], expected, 1e-2)


SAFE = {
    "silu": "s=Sigmoid(c) y=Mul(c,s)",
    "silu_by_exp": "n=Neg(c) e=Exp(n) d=Add(e,one) y=Div(c,d)",
    "hard_swish": "a=Add(c,three) b=Clip(a,zero,six) m=Mul(c,b) y=Div(m,six)",
    "mish": "e=Exp(c) a=Add(e,one) l=Log(a) t=Tanh(l) y=Mul(c,t)",
    "elu": "n=Min(c,zero) e=Exp(n) a=Sub(e,one) y=Max(c,a)",
    "gelu": "q=Pow(c,three) a=Mul(q,k) b=Add(a,c) t=Tanh(b) g=Add(t,one) y=Mul(c,g)",
    "squeeze_excite": "p=GlobalAveragePool(c) e=Conv(p,w) s=HardSigmoid(e) y=Mul(c,s)",
    "softmax": "m=ReduceMax(c) d=Sub(c,m) e=Exp(d) s=ReduceSum(e,channels) y=Div(e,s)",
    "gain": "a=Add(c,x) y=Div(a,k)",
    **{name: UNSAFE[name] for name in ("layer_norm", "l2_norm", "lp_pool", "norm_by_conv")},
}


@pytest.mark.parametrize("steps", SAFE.values(), ids=SAFE)
def test_what_comes_back_into_range_is_narrowed(steps, tmp_path):
    nodes = nodes_of(f"c=Conv(x,w) {steps} z=Conv(y,w)")
    case = Case(tmp_path, model(nodes, {"x": X}, WEIGHTS, outputs=["z"]), {})
    text = detfuse("opt", case.model, "--arch=sm_80", "--precision=fp16").stdout
    lines = {it.rpartition(" from ")[2]: it for it in text.splitlines()}
    assert ": f16[" in lines['"y"'] and "tf32=true" not in lines['"z"']


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "steps",
    [
        L2_NORM,
        UNSAFE["layer_norm"],
        UNSAFE["norm_by_conv"],
        "q=Mul(c,c) s=ReduceSum(q,channels) t=Clip(s,eps) n=Sqrt(t) y=Div(c,n)",
    ],
    ids=["l2_norm", "layer_norm", "norm_by_conv", "clipped"],
)
def test_an_fp16_file_keeps_fp32_between_nodes(steps, device, tmp_path):
    case, expected = case_of(tmp_path, "c=Conv(x,w) " + steps, X, np.float16)
    got = case.run("--check", device=device)["y"]
    assert_close(got, expected.astype(np.float16), 1e-2 if device == DEVICE else 1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "ending", ["d=Sub(h,one) y=Sqrt(d)", "b=CastBack(h) y=Neg(b)", "y=Cast(h)"]
)
def test_a_cast_rounds_where_onnx_runtimes_does(ending, device, tmp_path):
    x = {"x": np.float32([1 + 2**-12, 1e5])}
    proto = model(nodes_of("a=Abs(x) h=Cast(a) " + ending), x, {"one": np.float16(1)})
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, x)[0]
    np.testing.assert_array_equal(Case(tmp_path, proto, x).run(device=device)["y"], expected)


@pytest.mark.parametrize(
    "gain, x, fault, dtype",
    [
        (1e3, X, "overflow", np.float32),
        (1e3, X, "overflow", np.float16),
        (1e-2, X * 1e-6, "underflow", np.float32),
    ],
)
def test_check_names_the_node_that_leaves_the_range(gain, x, fault, dtype, tmp_path):
    weights = {"gain": WEIGHTS["w"] * gain, "w": WEIGHTS["w"] / 100}
    steps = "c=Conv(x,gain) a=Mul(c,k) r=Relu(a) y=Conv(r,w)"
    k = np.float32(0.5 if fault == "overflow" else 0.01)
    case, expected = case_of(tmp_path, steps, x, dtype, k=k, **weights)
    flags = ["--check", *["--precision=fp16"] * (dtype == np.float32)]
    said = case.refusal(*flags)
    assert f'The values of "r" {fault} f16: the largest is ' in said
    assert said.endswith(" with: --keep-fp32=r\n")
    assert_close(case.run(*flags, "--keep-fp32=r")["y"], expected.astype(dtype), 1e-2)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_check_finds_the_nodes_whose_rounding_is_magnified(precision, tmp_path):
    """Each edge is the difference of nearly equal values."""
    steps = "a=Conv(x,w) b=Add(a,offset) edge/1=Conv(b,edge) c=Add(edge/1,offset)"
    steps += " edge/2=Conv(c,edge) r=Relu(edge/2) y=Conv(r,w)"
    edge = (np.eye(8) - np.roll(np.eye(8), 1, 0)).reshape(8, 8, 1, 1)
    case, expected = case_of(tmp_path, steps, X / 700, edge=edge, offset=np.float32(500))
    said = case.refusal("--check", f"--precision={precision}")
    assert "No value leaves its type's range" in said
    advice = shlex.split(said.partition(" with: ")[2].splitlines()[0])
    assert advice == ["--keep-fp32=edge/*"]
    assert_close(case.run(f"--precision={precision}", *advice)["y"], expected, 1e-2)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_a_kept_conv_is_exact_beside_its_sibling(precision, tmp_path):
    nodes = nodes_of("r=Relu(x) a=Conv(r,w) b=Conv(r,other)")
    weights = {"w": WEIGHTS["w"], "other": noise(8, 8, 1, 1, seed=1)}
    case = Case(tmp_path, model(nodes, {"x": X}, weights, outputs=["a", "b"]), {"x": X})
    exact, got = case.run(device="ref"), case.run(f"--precision={precision}", "--keep-fp32=[b-c]")
    assert_close(got["b"], exact["b"], 1e-6)
    assert np.abs(got["a"] - exact["a"]).max() > 1e-5 * np.abs(exact["a"]).max()


def test_a_pattern_that_keeps_nothing_is_refused(tmp_path):
    case, _ = case_of(tmp_path, "stem=Conv(x,w) y=Relu(stem)", X)
    said = case.refusal("--keep-fp32=stme*")
    assert 'no node to keep in fp32 matches "stme*"' in said and '"stem"' in said


def test_a_dump_replays_an_fp16_file_and_what_was_kept(tmp_path):
    case, _ = case_of(tmp_path, "c=Conv(x,w) " + L2_NORM, X, np.float16)
    got = case.run("--keep-fp32=c*", "--dump-dir", tmp_path / "dump")["y"]
    assert "--keep-fp32=c " in (tmp_path / "dump/replay.sh").read_text()
    detfuse(command=tmp_path / "dump/replay.sh")
    assert np.array_equal(np.load(tmp_path / "dump/replayed/y.npy"), got)
