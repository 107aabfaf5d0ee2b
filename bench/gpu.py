"""Times detfuse beside PyTorch on one GPU, after checking its answers. Prints a Markdown table.

With --device sim it rehearses: it checks the answers, runs the peer on the CPU and shows no time.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
from workloads import WORKLOADS, Workload, export

RUNS_IN_SAMPLE, SAMPLES = 10, 200  # As in `detfuse bench`.


@dataclass
class Mode:
    flags: list[str]
    dtype: torch.dtype
    tolerance: float


MODES = {
    "fp16": Mode(["--precision=fp16", "--native-edges"], torch.float16, 1e-2),
    "fp32": Mode([], torch.float32, 1e-4),
}


def microseconds(run: Callable[[], object], runs: int) -> float:
    """The median time of `run`, divided by the `runs` of the workload that it queues."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(SAMPLES):
        start.record()
        run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / runs)
    return float(statistics.median(samples))


def peer_runs(workload: Workload, dtype: torch.dtype, device: str) -> list[Callable[[], object]]:
    """One sample's worth of the peer, for each memory format."""

    def prepare(layout: torch.memory_format) -> Callable[[], object]:
        module = copy.deepcopy(workload.peer).to(device, dtype, memory_format=layout)
        inputs = [x.to(device, dtype) for x in workload.peer_inputs]
        inputs[0] = inputs[0].contiguous(memory_format=layout)

        def run() -> None:
            for _ in range(RUNS_IN_SAMPLE if device == "cuda" else 1):
                module(*inputs)

        run()  # cuDNN chooses its algorithms.
        return run

    return [prepare(layout) for layout in (torch.contiguous_format, torch.channels_last)]


def time_peer(workload: Workload, dtype: torch.dtype) -> float:
    """The fastest of both memory formats, called eagerly or replayed from a CUDA graph."""
    times = []
    for run in peer_runs(workload, dtype, "cuda"):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        times += [microseconds(run, RUNS_IN_SAMPLE), microseconds(graph.replay, RUNS_IN_SAMPLE)]
    return min(times)


def measure(name: str, detfuse: Path, device: str, folder: Path) -> bool:
    """Prints a row for each mode, and returns whether every answer was right."""
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    expected = export(workload, folder)
    arguments = [
        f"{folder}/model.onnx",
        *(f"--input={x}={folder}/{x}.npy" for x in workload.inputs),
    ]
    right = True
    for label, mode in MODES.items():
        shared = [*arguments, f"--device={device}", *mode.flags]
        subprocess.run([detfuse, "run", *shared, f"--output-dir={folder}"], check=True)
        error = np.max(
            [
                np.abs(np.load(folder / f"{key}.npy") - y.numpy()).max() / y.abs().max().item()
                for key, y in expected.items()
            ]
        )
        within = bool(error <= mode.tolerance)
        right &= within
        timing = json.loads(subprocess.check_output([detfuse, "bench", *shared, "--json"]))
        times = ["not measured"] * 3
        if timing["gpu_time"]:
            ours, theirs = timing["median_ms"] * 1000, time_peer(workload, mode.dtype)
            times = [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"]
        else:
            peer_runs(workload, torch.float32, "cpu")
        verdict = f"{error:.1e}" + ("" if within else " WRONG")
        print("|", " | ".join([name, label, workload.peer_name, *times, verdict]), "|", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detfuse", type=Path)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="all by default")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; --device sim rehearses without one")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32 on both sides.

    where = torch.cuda.get_device_name() if options.device == "cuda" else "The simulator"
    versions = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
    print(f"{where}; {versions}, cuDNN {torch.backends.cudnn.version()}\n")
    print(
        "| Workload | Mode | Peer | detfuse, µs | Peer, µs | Speed-up | Error |\n"
        + "|---" * 7
        + "|",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        right = [
            measure(name, options.detfuse.resolve(), options.device, Path(folder))
            for name in options.workload or WORKLOADS
        ]
    sys.exit(0 if all(right) else 1)


if __name__ == "__main__":
    main()
