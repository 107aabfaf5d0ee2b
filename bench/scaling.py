"""Times ten times the graph to fuse, and ten times the work for the CPU: `scaling.py DETFUSE`."""

import json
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
POOLER = """graph @g(%x: f32[1,256,h,w], %boxes: f32[r,4], %batch: i64[r]) {
  %y = roi_align(%boxes, %batch, %x) {size=[7,7], ratio=2}  return %y }"""
CONVS = """graph @g(%x: f32[1,128,h,w]) { %u = random 1 1 : f32[128,128,3,3]
  %v = random 2 1 : f32[64,128,1,1]
  %0 = conv(%x, %u) {pads=[1,1,1,1]}  %1 = relu(%0)  %y = conv(%1, %v)  return %y }"""
# A graph, and its shapes at a size.
RUNS: dict[str, tuple[str, Callable[[int], list[str]]]] = {
    "RoIs of a pooler": (
        POOLER,
        lambda k: ["x=1,256,100,168", f"boxes={500 * k},4", f"batch={500 * k}"],
    ),
    "Pixels of a pooler": (POOLER, lambda k: [f"x=1,256,{40 * k},168", "boxes=500,4", "batch=500"]),
    "Pixels of two convs": (CONVS, lambda k: [f"x=1,128,{40 * k},168"]),
}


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


def on_cpu(detfuse: str, path: Path, shapes: list[str]) -> float:
    """The best run of three processes."""
    command = [
        detfuse,
        "bench",
        str(path),
        "--device=cpu",
        "--json",
        *(f"--shape={x}" for x in shapes),
    ]
    reports = [subprocess.check_output(command, stderr=subprocess.DEVNULL) for _ in range(3)]
    return min(float(json.loads(report)["min_ms"]) for report in reports)


def print_row(what: str, once: float, tenfold: float) -> None:
    print(f"| {what} | {once:.1f} | {tenfold:.1f} | {tenfold / once:.1f} |", flush=True)


def main(detfuse: str, folder: Path) -> None:
    print("| Ten times the | Once, ms | Tenfold, ms | Ratio |\n|---|---|---|---|")
    for kind in (residual, branches, pointwise, shapes):
        times = [milliseconds(detfuse, kind, BLOCKS * k, folder / "chain.onnx") for k in (1, 10)]
        print_row(f"Blocks to fuse: {kind.__name__}", *times)
    for what, (text, sizes) in RUNS.items():
        (folder / "run.dfir").write_text(text, encoding="utf-8")
        print_row(what, *(on_cpu(detfuse, folder / "run.dfir", sizes(k)) for k in (1, 10)))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
