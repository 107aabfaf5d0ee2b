"""Each imported op against ONNX Runtime, on the interpreter and on the kernels."""

import numpy as np
import onnxruntime
import pytest
from cli_harness import DEVICE, Case, assert_close, model, node, noise

X = {"x": noise(2, 6, 9, 8)}
W = {"w": noise(4, 6, 3, 2), "b": noise(4)}
ROIS = {
    "x": noise(2, 4, 12, 10),
    "r": np.float32([[1, 2, 15, 20], [-6, -3, 9, 30], [5, 5, 5.5, 6], [14, 3, 28, 9]]),
    "i": np.int64([0, 1, 1, 0]),
}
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


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name, tmp_path):
    nodes, inputs, weights, opset = CASES[name]
    proto = model(nodes, inputs, {key: np.asarray(x) for key, x in weights.items()}, opset)
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    (expected,) = session.run(None, inputs)
    for device in ("ref", DEVICE):
        assert_close(Case(tmp_path, proto, inputs).run(device=device)["y"], expected)


def test_constant_nodes(tmp_path):
    nodes = [
        node("Constant", "", "a", value_floats=[1.0, 2.0]),
        node("Constant", "", "b", value_float=3.0),
        node("Mul", "a,b"),
    ]
    for constant in nodes[:2]:
        del constant.input[:]
    assert Case(tmp_path, model(nodes, {}), {}).run()["y"].tolist() == [3, 6]
