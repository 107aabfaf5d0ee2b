"""Times detfuse beside PyTorch on one GPU, after checking its answers. Prints Markdown tables.

With --device sim it rehearses: it checks the answers, runs the peers on the CPU and shows no time.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from gpu_peers import KINDS, microseconds, ways
from torch import Tensor
from workloads import WORKLOADS, Workload, error_of

# What an H100 reaches, for each microsecond: in a large fp16 matrix product, and in a copy.
FLOPS, BYTES = 800e6, 3e6
NETWORKS = "mobilenet_fpn", "inception_v3"


@dataclass
class Mode:
    flags: list[str]
    dtype: torch.dtype
    tolerance: float


MODES = {
    "fp16": Mode(["--precision=fp16", "--native-edges"], torch.float16, 1e-2),
    "fp32": Mode([], torch.float32, 1e-4),
}


@dataclass
class Job:
    name: str
    mode: Mode
    detfuse: Path
    device: str
    folder: Path

    def call(self, verb: str, *words: str) -> bytes:
        target = ["--device=cuda"] if self.device == "cuda" else ["--device=sim", "--arch=sm_90a"]
        return subprocess.check_output([self.detfuse, verb, *words, *target, *self.mode.flags])

    @property
    def peer_device(self) -> str:
        return "cuda" if self.device == "cuda" else "cpu"


def set_up() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32 on both sides.


def prepare(job: Job) -> None:
    """Exports, and fills both sides' kernel caches. Nothing is timed, so several run at once."""
    set_up()
    workload = Workload.build(job.name)
    torch.save(workload.export(job.folder), job.folder / "expected.pt")
    if job.device == "cuda":
        job.call("compile", f"{job.folder}/model.onnx", "--all-candidates", f"-o{job.folder}/k")
        time_peers(job, workload, None, ["torch.compile"])


def time_peers(
    job: Job, workload: Workload, expected: dict[str, Tensor] | None, kinds: list[str]
) -> dict[str, list[float]]:
    """Warm and cold times of each way that is right. With nothing `expected`, it only compiles."""
    times = {}
    # The CPU has few fp16 kernels.
    dtype = job.mode.dtype if job.device == "cuda" else torch.float32
    for kind in kinds:
        try:
            for way, run in ways(workload, kind, job.peer_device, dtype):
                results = run()
                if expected is None:
                    break
                results = results if isinstance(results, tuple) else [results]
                for got, y in zip(results, expected.values(), strict=True):
                    # torchvision rounds boxes to the maps' type, which moves them by half a pixel.
                    if "boxes" not in workload.inputs or dtype == torch.float32:
                        limit = 5 * job.mode.tolerance * y.abs().max().item()
                        torch.testing.assert_close(got.float().cpu(), y, rtol=0, atol=limit)
                timed = job.device == "cuda"
                times[way] = [microseconds(run, cold) for cold in (False, True) if timed]
        except Exception as error:  # A peer that fails is reported, and the others go on.
            print(f"{job.name}: {kind} failed: {error}", file=sys.stderr, flush=True)
    return times


def floor_of(workload: Workload, expected: dict[str, Tensor]) -> float:
    """The microseconds of the products or of the edges' bytes in fp16, whichever is longer."""
    elements: int = sum(x.numel() for x in [*workload.inputs.values(), *expected.values()])
    return max(workload.flops() / FLOPS, 2 * elements / BYTES)


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def measure(job: Job, details: list[str]) -> bool:
    """Prints a row for a warm and a cold L2, and returns whether the answer was right."""
    workload, expected = Workload.build(job.name), torch.load(job.folder / "expected.pt")
    files = workload.arguments(job.folder)
    tune = ["--tune"] if job.device == "cuda" else []
    job.call("run", *files, *tune, f"--output-dir={job.folder}")
    error = error_of(job.folder, expected)
    right = error <= job.mode.tolerance
    verdict = f"{error:.1e}" + ("" if right else " WRONG")
    peers = time_peers(job, workload, expected, list(KINDS))
    floor = floor_of(workload, expected)
    timing = json.loads(job.call("bench", *files, "--json")) if job.device == "cuda" else {}
    if not timing.get("gpu_time") or not peers:
        ran = "; ".join(peers) or "none ran"
        print(
            row(job.name, "", "not measured", ran, "", "", f"{floor:.0f}", "", verdict), flush=True
        )
        return right and bool(peers)
    for i, (cache, key) in enumerate([("warm", "median_ms"), ("cold", "cold_l2_ms")]):
        ours = timing[key] * 1000
        theirs, best = min((times[i], way) for way, times in peers.items())
        cells = f"{ours:.1f}", best, f"{theirs:.1f}", f"{theirs / ours:.2f}x"
        print(
            row(job.name, cache, *cells, f"{floor:.0f}", f"{floor / ours:.0%}", verdict), flush=True
        )
    details += [row(job.name, way, *(f"{t:.1f}" for t in times)) for way, times in peers.items()]
    return right


def heading(*cells: str) -> str:
    return row(*cells) + "\n" + row(*["---"] * len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detfuse", type=Path)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--precision", choices=MODES, default="fp16")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="all by default")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; --device sim rehearses without one")
    set_up()

    where = torch.cuda.get_device_name() if options.device == "cuda" else "The simulator"
    versions = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
    print(f"{where}, {options.precision}; {versions}, cuDNN {torch.backends.cudnn.version()}\n")
    details: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        shared = MODES[options.precision], options.detfuse.resolve(), options.device
        jobs = [Job(name, *shared, Path(folder, name)) for name in options.workload or WORKLOADS]
        workers = max(len(os.sched_getaffinity(0)) // 2, 1)
        columns = (
            "detfuse, µs",
            "Best peer",
            "Its µs",
            "Speed-up",
            "H100 floor, µs",
            "Floor's share",
        )
        print(heading("Workload", "L2", *columns, "Error"), flush=True)
        right = []
        # Whole networks compile for longest. They go last, in case the time runs out.
        for networks in (False, True):
            wave = [job for job in jobs if (job.name in NETWORKS) == networks]
            with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
                prepared = [pool.submit(prepare, job) for job in wave]
            for job, outcome in zip(wave, prepared, strict=True):
                try:
                    outcome.result()
                    right.append(measure(job, details))
                except Exception as error:  # The other workloads still give their figures.
                    print(row(job.name, "", f"FAILED: {error}"), flush=True)
                    right.append(False)
    if details:
        print("", heading("Workload", "Peer", "Warm, µs", "Cold, µs"), *details, sep="\n")
    sys.exit(0 if all(right) else 1)


if __name__ == "__main__":
    main()
