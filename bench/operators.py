"""Times single operators of awkward shapes beside ONNX Runtime, on one thread, and prints a table.

Inputs and results are NCHW. Times are the thread's CPU time for a call from Python.
"""

import argparse
import sys
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from markdown import table
from selection import Array, load, milliseconds


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@dataclass
class Job:
    nodes: str  # In ONNX's text. They compute `y`.
    inputs: dict[str, Array]
    weights: dict[str, Array] = field(default_factory=dict)

    def text(self) -> str:
        names = {"float32": "float", "int64": "int64"}
        ports = [f"{names[x.dtype.name]}{list(x.shape)} {name}" for name, x in self.inputs.items()]
        return f"g({', '.join(ports)}) => (float[] y) {{ {self.nodes} }}"


def unary(op: str, *shape: int) -> Job:
    return Job(f"y = {op}(x)", {"x": normal(*shape)})


def conv(op: str, x: Array, w: Array, constant: bool = True) -> Job:
    nodes = f"y = {op}(x, w)"
    return Job(nodes, {"x": x}, {"w": w}) if constant else Job(nodes, {"x": x, "w": w})


def resize(mode: str, scale: float, *shape: int) -> Job:
    nearest = ', coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
    return Job(
        f'y = Resize<mode="{mode}"{nearest if mode == "nearest" else ""}>(x, , scales)',
        {"x": normal(*shape)},
        {"scales": np.array([1, 1, scale, scale], np.float32)},
    )


def one_roi(side: float, ratio: int) -> Job:
    box = np.array([[70, 40, 70 + side, 40 + side]], np.float32)
    return Job(
        f"y = RoiAlign<output_height=7, output_width=7, sampling_ratio={ratio}>(x, boxes, batch)",
        {"x": normal(1, 256, 200, 304), "boxes": box, "batch": np.zeros(1, np.int64)},
    )


def jobs() -> dict[str, Job]:
    halving = "kernel_shape=[2,2], strides=[2,2]"
    return {
        "A call alone": unary("Neg", 1),
        "ConvTranspose 2x2, 24 channels to 1": conv(
            "ConvTranspose<strides=[2,2]>", normal(1, 24, 240, 240), normal(24, 1, 2, 2)
        ),
        "ConvTranspose 4x4, depthwise": conv(
            "ConvTranspose<strides=[2,2], pads=[1,1,1,1], group=64>",
            normal(1, 64, 64, 64),
            normal(64, 1, 4, 4),
        ),
        "Conv 3x3, dilation 6": conv(
            "Conv<dilations=[6,6], pads=[6,6,6,6]>", normal(1, 256, 19, 19), normal(256, 256, 3, 3)
        ),
        "Conv 3x3, dilation 24": conv(
            "Conv<dilations=[24,24], pads=[24,24,24,24]>",
            normal(1, 256, 33, 33),
            normal(128, 256, 3, 3),
        ),
        "Conv 3x3, weights at run time": conv(
            "Conv<pads=[1,1,1,1]>", normal(1, 256, 7, 7), normal(256, 256, 3, 3), constant=False
        ),
        "MatMul of one row, weights at run time": conv(
            "MatMul", normal(1, 1024), normal(1024, 1024), constant=False
        ),
        "Softmax, rows of 2": unary("Softmax", 16800, 2),
        "Softmax, rows of 21": unary("Softmax", 3234, 21),
        "Softmax, rows of 300": unary("Softmax", 8, 300, 300),
        "Softmax across 16 channels": unary("Softmax<axis=1>", 1, 16, 4, 8400),
        "Resize, nearest, twice the size": resize("nearest", 2, 1, 128, 40, 40),
        "Resize, nearest, 1.5 times the size": resize("nearest", 1.5, 1, 128, 40, 40),
        "Resize, linear, half the size": resize("linear", 0.5, 1, 3, 720, 1280),
        "MaxPool 1x1, stride 2, of 13x19": unary(
            "MaxPool<kernel_shape=[1,1], strides=[2,2]>", 1, 256, 13, 19
        ),
        "MaxPool 2x2 of 14x14": unary(f"MaxPool<{halving}>", 1, 256, 14, 14),
        "MaxPool 3x3 of one channel": unary(
            "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>", 1, 1, 256, 256
        ),
        "AveragePool 2x2 of 3 channels": unary(f"AveragePool<{halving}>", 1, 3, 320, 320),
        "GlobalAveragePool of 7x7": unary("GlobalAveragePool", 1, 1024, 7, 7),
        "RoiAlign, one box of 20 pixels": one_roi(20, 2),
        "RoiAlign, one box of 140 pixels": one_roi(140, 2),
        "RoiAlign, one box of 60 pixels, adaptive": one_roi(60, 0),
    }


def measure(name: str, job: Job, seconds: float) -> list[str]:
    runs = {who: load(who, job.text(), job.weights) for who in ("detfuse", "peer")}
    got, wanted = (run(job.inputs)[0] for run in runs.values())
    if got.shape != wanted.shape or not np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max():
        sys.exit(f"{name}: the results differ")
    ours, theirs = milliseconds(runs, [job.inputs], seconds)
    return [name, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="the start of the jobs' names")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each row")
    options = parser.parse_args()
    chosen = {name: job for name, job in jobs().items() if name.startswith(options.only)}
    rows = [measure(name, job, options.seconds) for name, job in chosen.items()]
    print(f"ONNX Runtime {onnxruntime.__version__}, on one thread.\n")
    print(table(["Job", "detfuse, ms", "ONNX Runtime, ms", "Gain"], rows))


if __name__ == "__main__":
    main()
