"""Times detfuse beside its CPU peers in fp32, after checking every answer.

Prints Markdown tables, and writes them and a plot to BUILD/bench.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure
from peer import PEERS
from workloads import WORKLOADS, Workload, error_of

TOLERANCE = 1e-4
Timing = dict[str, float]


@dataclass
class Result:
    gflop: float
    errors: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[Timing]] = field(default_factory=dict)
    cold_ms: float = 0

    def median(self, who: str, key: str = "median_ms") -> float:
        return statistics.median(timing[key] for timing in self.rounds[who])

    def ratio(self, *peers: str) -> float:
        """To the fastest of these, or else of all."""
        return min(map(self.median, peers or PEERS)) / self.median("detfuse")


def ask(worker: "subprocess.Popen[str]", line: str) -> Timing:
    assert worker.stdin and worker.stdout
    print(line, end="", file=worker.stdin, flush=True)
    answer: Timing = json.loads(worker.stdout.readline() or sys.exit(f"{worker.args!r} failed"))
    time.sleep(0.3)  # Its threads spin for a while.
    return answer


def measure(name: str, options: argparse.Namespace, folder: Path) -> Result:
    workload = Workload.build(name)
    expected = workload.export(folder)
    result = Result(workload.flops() / 1e9)

    def detfuse(*words: str) -> str:
        flags = ["--device=cpu", f"--threads={options.threads}", *workload.arguments(folder)]
        env = os.environ | {"DETFUSE_CACHE_DIR": str(folder / "cache")}
        return subprocess.check_output(
            [options.build / "detfuse", *words, *flags], env=env, text=True
        )

    result.cold_ms = json.loads(detfuse("bench", "--json"))["compile_ms"]
    detfuse("run", f"--output-dir={folder / 'detfuse'}")
    with ExitStack() as stack:
        workers = {}
        for peer in PEERS:
            script = Path(__file__).with_name("peer.py")
            command = [sys.executable, str(script), peer, name, str(folder), str(options.threads)]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            workers[peer] = stack.enter_context(worker)
            ask(worker, "")
        result.errors = {who: error_of(folder / who, expected) for who in ["detfuse", *PEERS]}
        for _ in range(options.rounds):
            result.rounds.setdefault("detfuse", []).append(json.loads(detfuse("bench", "--json")))
            for peer, worker in workers.items():
                result.rounds.setdefault(peer, []).append(ask(worker, "\n"))
    return result


def table(heads: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *rows])


def report(results: dict[str, Result], peak: float, threads: int) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["A CPU"]
    versions = ", ".join(f"{it} {version(it)}" for it in ("onnxruntime", "openvino", "torch"))
    times, costs = [], []
    for name, it in results.items():
        share = f"{it.gflop / it.median('detfuse') * 1000 / peak:.0%}" if it.gflop else ""
        medians = [f"{it.median(who):.1f}" for who in ["detfuse", *PEERS]]
        times.append([f"`{name}`", *medians, f"{it.ratio():.2f}x", share])
        memory = [
            f"{it.median(who, 'peak_bytes') / 2**20:.0f}" for who in ("detfuse", "ONNX Runtime")
        ]
        compiling = [f"{it.cold_ms:.0f}", f"{it.median('detfuse', 'compile_ms'):.0f}"]
        costs.append([f"`{name}`", *memory, *compiling, f"{it.errors['detfuse']:.1e}"])
    convs = [it.ratio() for it in results.values() if it.gflop]
    mean = (
        f" The conv workloads' geometric mean is {statistics.geometric_mean(convs):.2f}x."
        if convs
        else ""
    )
    return "\n".join(
        [
            f"{processor[0]}, {threads} threads, with an FMA peak of {peak:.0f} GFLOP/s.",
            f"{versions}.\n",
            f"Times are in ms.{mean}\n",
            table(["Workload", "detfuse", *PEERS, "Over the fastest", "Of the FMA peak"], times),
            table(
                [
                    "Workload",
                    "Peak MiB",
                    "ONNX Runtime's",
                    "Compile, ms",
                    "From the cache",
                    "Error",
                ],
                costs,
            ),
        ]
    )


def plot(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.7 * len(results)), layout="constrained")
    axes = figure.subplots()
    for i, peer in enumerate(PEERS):
        ratios = [it.ratio(peer) for it in results.values()]
        rows = [row + (i - 1.5) / 5 for row in range(len(results))]
        bars = axes.barh(rows, [ratio - 1 for ratio in ratios], 0.2, left=1, label=peer)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=2, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("detfuse's speed-up over each peer")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of detfuse and fma_peak")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    peak = float(subprocess.check_output([options.build / "fma_peak", str(options.threads)]))
    results = {}
    for name in options.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(name, options, Path(folder))
        print(f"{name}: {results[name].ratio():.2f}x", file=sys.stderr)
    text, out = report(results, peak, options.threads), options.build / "bench"
    out.mkdir(exist_ok=True)
    (out / "cpu.md").write_text(text, encoding="utf-8")
    plot(results, out / "cpu.png")
    print(f"{text}\nThe plot is {out / 'cpu.png'}")
    for name, result in results.items():
        for who, error in result.errors.items():
            if not error <= TOLERANCE:
                print(f"{who} is off PyTorch's result by {error:.1e} on {name}", file=sys.stderr)
    sys.exit(not all(it.errors["detfuse"] <= TOLERANCE for it in results.values()))


if __name__ == "__main__":
    main()
