"""How near each CPU kernel comes to the limit that the machine's arithmetic or memory sets it."""

import json
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from markdown import table


@dataclass
class Peaks:
    fp32: float  # GFLOP/s.
    int8: float
    copy: dict[int, float]  # GB/s, by the bytes that a copy touches.

    @staticmethod
    def measure(build: Path, threads: int, isa: str) -> "Peaks":
        found = json.loads(subprocess.check_output([build / "fma_peak", str(threads), isa]))
        copy = {int(size): rate for size, rate in found["copy"].items()}
        return Peaks(found["fp32"], found["int8"], copy)

    def bandwidth(self, size: float) -> float:
        """That of the largest copy that is no larger, which lies in the same cache or a nearer."""
        return self.copy[max((it for it in self.copy if it <= size), default=min(self.copy))]

    def __str__(self) -> str:
        copies = ", ".join(f"{rate:.0f} at {it / 2**20:g}" for it, rate in self.copy.items())
        return (
            f"The measured peaks are {self.fp32:.0f} GFLOP/s in fp32 and {self.int8:.0f} GOP/s in "
            f"int8. A copy's GB/s, by the MiB that it touches, are {copies}."
        )


@dataclass
class Kernel:
    name: str
    ops: list[str]
    ms: float
    flops: float
    size: float  # Bytes.
    compute_ms: float  # The least that its arithmetic could take.
    memory_ms: float

    @staticmethod
    def of(row: dict[str, Any], peaks: Peaks) -> "Kernel":
        """From a row of `detfuse bench --profile --json`."""
        flops, size, integer = row["flops"], row["bytes"], row["integer_flops"]
        compute = ((flops - integer) / peaks.fp32 + integer / peaks.int8) / 1e6
        memory = size / peaks.bandwidth(size) / 1e6
        return Kernel(row["name"], row["ops"], row["ms"], flops, size, compute, memory)

    @property
    def family(self) -> str:
        return self.name.partition("_")[2]


def share_of_limit(kernels: Sequence[Kernel]) -> float:
    return sum(max(it.compute_ms, it.memory_ms) for it in kernels) / sum(it.ms for it in kernels)


def families_table(kernels: Iterable[Kernel]) -> str:
    families: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        families.setdefault(kernel.family, []).append(kernel)
    times = {family: sum(it.ms for it in members) for family, members in families.items()}
    rows = [
        [
            f"`{family}`",
            f"{len(families[family])}",
            f"{ms:.2f}",
            f"{ms / sum(times.values()):.1%}",
            f"{share_of_limit(families[family]):.0%}",
        ]
        for family, ms in sorted(times.items(), key=lambda it: -it[1])
    ]
    return table(["Family", "Kernels", "ms", "Of the time", "Of their limit"], rows)


def kernels_table(kernels: Iterable[Kernel]) -> str:
    rows = [
        [
            f"`{it.name}`",
            f"{it.ms:.3f}",
            f"{it.flops / it.ms / 1e6:.0f}",
            f"{it.size / it.ms / 1e6:.0f}",
            "compute" if it.compute_ms > it.memory_ms else "memory",
            f"{share_of_limit([it]):.0%}",
            ", ".join(it.ops),
        ]
        for it in kernels
    ]
    return table(["Kernel", "ms", "GFLOP/s", "GB/s", "Limit", "Of its limit", "Ops"], rows)
