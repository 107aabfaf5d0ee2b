"""Times importing and fusing graphs of two lengths, ten times apart: `scaling.py DETFUSE`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Nodes = list[onnx.NodeProto]
BLOCKS = 300


def node(op: str, inputs: str, output: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(op, inputs.split(), [output], name=output, **attributes)


def residual(x: str, y: str) -> Nodes:
    return [
        node("Conv", f"{x} w b", f"{y}a"),
        node("BatchNormalization", f"{y}a b b b b", f"{y}b"),
        node("Add", f"{y}b {x}", f"{y}c"),
        node("Relu", f"{y}c", y),
    ]


def branches(x: str, y: str) -> Nodes:
    halves = [node("Conv", f"{x} {half}", y + half) for half in "uv"]
    return [*halves, node("Concat", f"{y}u {y}v", f"{y}c", axis=1), node("Relu", f"{y}c", y)]


def pointwise(x: str, y: str) -> Nodes:
    return [node("Tanh", x, f"{y}a"), node("Mul", f"{y}a {x}", f"{y}b"), node("Add", f"{y}b t0", y)]


def shapes(x: str, y: str) -> Nodes:
    return [
        node("Shape", x, f"{y}s"),
        node("Flatten", x, f"{y}f"),
        node("Tanh", f"{y}f", f"{y}t"),
        node("Reshape", f"{y}t {y}s", y),
    ]


def milliseconds(detfuse: str, block: Callable[[str, str], Nodes], count: int, path: Path) -> float:
    """The best of three processes."""
    sizes = {"w": (8, 8, 1, 1), "u": (4, 8, 1, 1), "v": (4, 8, 1, 1), "b": (8,)}
    random = np.random.default_rng(0)
    graph = helper.make_graph(
        [it for i in range(count) for it in block(f"t{i}", f"t{i + 1}")],
        "chain",
        [helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, ["n", 8, "h", "w"])],
        [helper.make_empty_tensor_value_info(f"t{count}")],
        [numpy_helper.from_array(random.random(size, np.float32), x) for x, size in sizes.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([detfuse, "opt", path, "-o", path.with_suffix(".dfir")], check=True)
        times.append(time.perf_counter() - start)
    return min(times) * 1000


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(f"| Block | {BLOCKS} blocks, ms | {10 * BLOCKS} blocks, ms | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in (residual, branches, pointwise, shapes):
            short, long = (
                milliseconds(sys.argv[1], kind, count, Path(folder, "chain.onnx"))
                for count in (BLOCKS, 10 * BLOCKS)
            )
            print(
                f"| {kind.__name__} | {short:.0f} | {long:.0f} | {long / short:.1f} |", flush=True
            )
