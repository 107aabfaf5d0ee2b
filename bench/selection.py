"""Times the CPU's selection kernels beside ONNX Runtime's, on one thread, and prints a table.

Times are the thread's CPU time for a call from Python, so other work on the machine hardly counts.
Memory is how far a first call raises the peak of a fresh process.
"""

import argparse
import functools
import math
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from markdown import table

import detfuse

Array = np.ndarray[Any, Any]
Job = tuple[str, dict[str, Array]]  # A graph in ONNX's text, and its inputs.
Run = Callable[[dict[str, Array]], list[Array]]


def scores(*shape: int, seed: int = 0) -> Array:
    """Most are low, as a detector's are."""
    return np.random.default_rng([seed, 0]).random(shape, np.float32) ** 4


def boxes(count: int, seed: int) -> Array:
    """Twenty or so around each object, in an image of 800 pixels."""
    rng = np.random.default_rng([seed, 1])
    objects = np.concatenate(
        [rng.uniform(0, 800, (count // 20, 2)), 2 ** rng.uniform(4, 8, (count // 20, 2))], 1
    )
    centres, sides = np.split(objects[rng.integers(len(objects), size=count)], 2, 1)
    centres = centres + sides * rng.normal(0, 0.08, sides.shape)
    sides = sides * np.exp(rng.normal(0, 0.1, sides.shape))
    return np.array([np.concatenate([centres - sides / 2, centres + sides / 2], 1)], np.float32)


def call_alone(count: int, seed: int) -> Job:
    """What every other row's time includes."""
    return "g(float[1] x) => (float[1] y) { y = Neg(x) }", {"x": scores(1, seed=seed)}


def arg_max(count: int, seed: int) -> Job:
    text = f"g(float[{count},80] x) => (int64[{count},1] y) {{ y = ArgMax<axis=1>(x) }}"
    return text, {"x": scores(count, 80, seed=seed)}


def arg_max_of_head(count: int, seed: int) -> Job:
    text = f"""g(float[1,84,{count}] x) => (int64[1,{count},1] y)
        <int64[1] first = {{4}}, int64[1] end = {{84}}, int64[1] axis = {{2}}> {{
        rows = Transpose<perm=[0,2,1]>(x)
        classes = Slice(rows, first, end, axis)
        y = ArgMax<axis=2>(classes) }}"""
    return text, {"x": scores(1, 84, count, seed=seed)}


def top_k(k: int, count: int, seed: int) -> Job:
    text = f"""g(float[{count}] x) => (float[{k}] values, int64[{k}] y) <int64[1] k = {{{k}}}> {{
        values, y = TopK(x, k) }}"""
    return text, {"x": scores(count, seed=seed)}


def top_classes(count: int, seed: int) -> Job:
    text = f"""g(float[{count},80] x) => (float[{count},3] values, int64[{count},3] y)
        <int64[1] k = {{3}}> {{ values, y = TopK(x, k) }}"""
    return text, {"x": scores(count, 80, seed=seed)}


def nonzero(count: int, seed: int) -> Job:
    text = f"""g(float[{count}] x) => (int64[1,k] y) <float least = {{0.25}}> {{
        passes = Greater(x, least)
        y = NonZero(passes) }}"""
    return text, {"x": scores(count, seed=seed)}


def nms(classes: int, most: int, least: float, count: int, seed: int) -> Job:
    text = f"""g(float[1,{count},4] boxes, float[1,{classes},{count}] scores) => (int64[k,3] y)
        <int64 most = {{{most}}}, float iou = {{0.5}}, float least = {{{least}}}> {{
        y = NonMaxSuppression(boxes, scores, most, iou, least) }}"""
    return text, {"boxes": boxes(count, seed), "scores": scores(1, classes, count, seed=seed)}


JOBS: dict[str, Callable[[int, int], Job]] = {
    "A call alone": call_alone,
    "ArgMax of 80 classes": arg_max,
    "ArgMax of 80 classes, transposed": arg_max_of_head,
    "TopK, 100": functools.partial(top_k, 100),
    "TopK, 1,000": functools.partial(top_k, 1000),
    "TopK, 3 of 80 classes": top_classes,
    "NonZero": nonzero,
    "NMS, at most 300": functools.partial(nms, 1, 300, 0.0),
    "NMS, no limit": functools.partial(nms, 1, 2**63 - 1, 0.0),
    "NMS, 80 classes of at most 100": functools.partial(nms, 80, 100, 0.25),
}


def load(who: str, text: str, weights: dict[str, Array] | None = None) -> Run:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for name, value in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    if who == "detfuse":
        compiled = detfuse.compile(model.SerializeToString(), device="cpu", threads=1)
        return lambda inputs: list(compiled.run(inputs))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: list(session.run(None, inputs))


def milliseconds(
    runs: dict[str, Run], calls: list[dict[str, Array]], seconds: float
) -> list[float]:
    """The median time of a call for each contender. They take turns."""
    samples: list[list[float]] = [[] for _ in runs]
    while math.fsum(map(math.fsum, samples)) * len(calls) < seconds:
        for times, run in zip(samples, runs.values(), strict=True):
            start = time.thread_time()
            for inputs in calls:
                run(inputs)
            times.append((time.thread_time() - start) / len(calls))
    return [statistics.median(times) * 1e3 for times in samples]


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def growth(who: str, text: str, inputs: dict[str, Array]) -> int:
    run = load(who, text)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before = peak_bytes()
    run(inputs)
    return peak_bytes() - before


def measure(name: str, count: int, seconds: float) -> list[str]:
    # Calls take turns at several inputs, or the processor would learn the branches of a sort.
    jobs = [JOBS[name](count, seed) for seed in range(max(1, min(32, 200_000 // count)))]
    text, first = jobs[0]
    runs = {who: load(who, text) for who in ("detfuse", "peer")}
    pairs = zip(runs["detfuse"](first), runs["peer"](first), strict=True)
    if not all(np.array_equal(got, wanted) for got, wanted in pairs):
        sys.exit(f"{name}: the results for {count} boxes differ")
    ours, theirs = milliseconds(runs, [inputs for _, inputs in jobs], seconds)
    memory = []
    for who in runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            memory.append(f"{process.submit(growth, who, text, first).result() / 2**20:.1f}")
    times = [f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x"]
    return [name, f"{count:,}", *times, " / ".join(memory)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="the start of the jobs' names")
    parser.add_argument("--boxes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each row")
    options = parser.parse_args()
    rows = [
        measure(name, count, options.seconds)
        for name, job in JOBS.items()
        for count in ([1] if job is call_alone else options.boxes)
        if name.startswith(options.only)
    ]
    print(f"ONNX Runtime {onnxruntime.__version__}, on one thread.\n")
    heads = ["Job", "Boxes", "detfuse, ms", "ONNX Runtime, ms", "Gain", "Memory of each, MiB"]
    print(table(heads, rows))


if __name__ == "__main__":
    main()
