"""Times detfuse beside PyTorch on one GPU, after checking its answers. Prints a Markdown table.

With --device sim it rehearses: it checks the answers, runs the peer on the CPU and shows no time.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from workloads import WORKLOADS, Workload, error_of

RUNS_IN_SAMPLE, SAMPLES = 10, 200  # As in `detfuse bench`.
PEER_MILLISECONDS = 400
LAYOUTS = torch.contiguous_format, torch.channels_last


@dataclass
class Mode:
    flags: list[str]
    dtype: torch.dtype
    tolerance: float


MODES = {
    "fp16": Mode(["--precision=fp16", "--native-edges"], torch.float16, 1e-2),
    "fp32": Mode([], torch.float32, 1e-4),
}


def microseconds(run: Callable[[], object]) -> float:
    """The median time of the workload, of which `run` queues one sample's worth."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples: list[float] = []
    while len(samples) < SAMPLES and sum(samples) < PEER_MILLISECONDS:
        start.record()
        run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return statistics.median(samples) * 1000 / RUNS_IN_SAMPLE


def time_peer(workload: Workload, dtype: torch.dtype) -> float:
    """The fastest of both memory formats, called eagerly or replayed from a CUDA graph."""
    times = []
    for layout in LAYOUTS:
        once = workload.peer(layout, "cuda", dtype)

        def run(once: Callable[[], object] = once) -> None:
            for _ in range(RUNS_IN_SAMPLE):
                once()

        run()  # cuDNN chooses its algorithms.
        times.append(microseconds(run))
        if "boxes" not in workload.inputs:  # The pooler waits for the size of each level.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                run()
            times.append(microseconds(graph.replay))
    return min(times)


def measure(name: str, detfuse: Path, device: str, folder: Path) -> bool:
    """Prints a row for each mode, and returns whether every answer was right."""
    workload = Workload.build(name)
    expected = workload.export(folder)
    right = True
    for label, mode in MODES.items():
        shared = [*workload.arguments(folder), f"--device={device}", *mode.flags]
        subprocess.run([detfuse, "run", *shared, f"--output-dir={folder}"], check=True)
        error = error_of(folder, expected)
        within = error <= mode.tolerance
        right &= within
        times = ["not measured"] * 3
        if device == "sim":
            for layout in LAYOUTS:
                workload.peer(layout)()
        else:
            timing = json.loads(subprocess.check_output([detfuse, "bench", *shared, "--json"]))
            if timing["gpu_time"]:
                ours, theirs = timing["median_ms"] * 1000, time_peer(workload, mode.dtype)
                times = [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"]
        verdict = f"{error:.1e}" + ("" if within else " WRONG")
        print("|", " | ".join([name, label, *times, verdict]), "|", flush=True)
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
        "| Workload | Mode | detfuse, µs | PyTorch, µs | Speed-up | Error |\n" + "|---" * 6 + "|",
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
