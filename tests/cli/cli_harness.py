"""Builds ONNX models, and runs the command on them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()
EXPORTS = ROOT / "tests/exports/data"
DEVICE = os.environ.get("DETFUSE_TEST_DEVICE", "sim")
HAS_LLVM = (BUILD / "libdetfuse_llvm.so").exists()  # The kit has none.
DEVICES = ["ref", DEVICE, *["cpu"] * HAS_LLVM]
needs_llvm = pytest.mark.skipif(not HAS_LLVM, reason="built without LLVM")


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(","), [output], **attributes)


def model(nodes, inputs, weights=None, opset=17, outputs=("y",), shapes=None):
    """`inputs` and `weights` map names to arrays, and `shapes` overrides the inputs' own."""
    ports = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(name, x.shape)
        )
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    stored = [numpy_helper.from_array(x, name) for name, x in (weights or {}).items()]
    graph = helper.make_graph(nodes, "g", ports, results, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def detfuse(*words, status=0, env=None, command="detfuse"):
    done = subprocess.run(
        [BUILD / command, *map(str, words)],
        capture_output=True,
        errors="replace",
        timeout=600,
        env=os.environ | (env or {}),
    )
    assert done.returncode in np.atleast_1d(status), done.stderr
    return done


class Case:
    """A model and its inputs, as files."""

    def __init__(self, folder, proto, inputs):
        self.model, self.out = folder / "model.onnx", folder / "out"
        if isinstance(proto, Path):
            self.model = proto
        else:
            self.model.write_bytes(proto.SerializeToString())
        self.inputs = []
        for i, (name, x) in enumerate(inputs.items()):
            np.save(folder / f"{i}.npy", x)
            self.inputs.append(f"--input={name}={folder}/{i}.npy")

    def call(self, *flags, device=DEVICE, **options):
        words = [self.model, *self.inputs, "--output-dir", self.out, "--device", device, *flags]
        return detfuse("run", *words, **options)

    def run(self, *flags, **options):
        self.call(*flags, **options)
        return {file.stem: np.load(file) for file in self.out.iterdir()}

    def explain(self, *flags):
        words = [self.model, *self.inputs, "--arch=sm_80", "--json", *flags]
        return json.loads(detfuse("explain", *words).stdout)

    def kernels(self, *flags):
        """Those that are not layout conversions."""
        return [kernel for kernel in self.explain(*flags)["kernels"] if kernel["kind"] != "layout"]

    def refusal(self, *flags, **options):
        said = self.call(*flags, status=1, **options).stderr
        assert not self.out.exists()
        return said


def assert_close(got, expected, tolerance=1e-4):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(
        got, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0)
    )


def exported(name):
    """The path of one of torch's exports, its inputs and torch's results."""
    arrays = dict(np.load(EXPORTS / f"{name.split('.')[0]}.npz"))
    results = {key: arrays.pop(key) for key in list(arrays) if key.startswith("out")}
    return EXPORTS / f"{name}.onnx", arrays, results


def small_conv():
    """A model with a symbolic image size, and its inputs."""
    inputs = {"x": noise(1, 8, 6, 7)}
    nodes = [node("Conv", "x,w,b", "c", name="stem", pads=[1, 1, 1, 1]), node("Relu", "c")]
    weights = {"w": noise(8, 8, 3, 3), "b": noise(8)}
    return model(nodes, inputs, weights, shapes={"x": [1, 8, "h", "w"]}), inputs
