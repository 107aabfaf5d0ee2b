"""Explains, checks and times roi_head.dfir: `demo.py DETFUSE FOLDER`. Needs only Python."""

import math
import shlex
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HEIGHT, WIDTH = 64, 96
BOXES = [(4, 6, 40, 30), (20.5, 10.25, 90, 60), (-8, 40, 30, 70), (50, 20, 53, 24)]


def save_npy(path: Path, code: str, shape: tuple[int, ...], values: Sequence[float]) -> None:
    """Writes float32 (`code` f) or int64 (`code` q)."""
    header = repr({"descr": {"f": "<f4", "q": "<i8"}[code], "fortran_order": False, "shape": shape})
    data = struct.pack(f"<{len(values)}{code}", *values)
    path.write_bytes(b"\x93NUMPY\1\0\x76\0" + header.ljust(117).encode() + b"\n" + data)


def show(*command: str) -> str:
    print(f"\n$ {shlex.join(command)}", flush=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="")
    return done.stdout if done.returncode == 0 else sys.exit(1)


def main(detfuse: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image = [
        math.sin(x / (5 + c)) * math.cos(y / (7 - c))
        for c in range(3)
        for y in range(HEIGHT)
        for x in range(WIDTH)
    ]
    save_npy(folder / "image.npy", "f", (1, 3, HEIGHT, WIDTH), image)
    save_npy(folder / "boxes.npy", "f", (len(BOXES), 4), [side for box in BOXES for side in box])
    save_npy(folder / "batch.npy", "q", (len(BOXES),), [0] * len(BOXES))

    model = Path(sys.argv[0]).with_name("roi_head.dfir")
    inputs = [f"--input={name}={folder / name}.npy" for name in ("image", "boxes", "batch")]
    on_sim = [str(model), "--precision", "fp16", "--device", "sim"]
    on_cpu = [str(model), "--device", "cpu"]
    checked = [f"--output-dir={folder}", "--check"]
    show(detfuse, "explain", *on_sim)
    show(detfuse, "run", *on_sim, *inputs, *checked)
    print("Those kernels ran on the simulator. For a GPU, repeat these with --device cuda.")
    show(detfuse, "run", *on_cpu, *inputs, *checked)
    sizes = ["--shape=image=1,3,480,640", "--shape=boxes=100,4", "--shape=batch=100"]
    fused, unfused = (
        float(show(detfuse, "bench", *on_cpu, *sizes, *flags).split()[0])
        for flags in ([], ["--no-fuse"])
    )
    print(f"\nOn this CPU, the fused kernels are {unfused / fused:.1f} times as fast.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
