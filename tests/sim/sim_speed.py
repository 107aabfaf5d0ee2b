"""Prints the simulator's own speed for each core of the host."""

import time

import numpy as np
from sim_harness import Dim, call, get, gpu, kernel, launch, load, upload
from test_sim_tensor_cores import gemms


def cpu_seconds(function: int, arguments: list[int], grid: Dim, block: int, shared: int) -> float:
    times = []
    for _ in range(5):
        start = time.process_time()
        launch(function, arguments, grid, block, shared)
        call("cuCtxSynchronize")
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    side, count = 1024, 1 << 24
    with gpu():
        a = upload(np.random.default_rng(0).normal(size=(side, side)).astype(np.float16))
        out = get("cuMemAlloc_v2", 4 * count)
        gemm = load(gemms(), "pipelined")
        seconds = cpu_seconds(gemm, [out, a, a, side, side, side], (8, 8), 128, 48 << 10)
        print(f"GEMM: {2 * side**3 / seconds / 1e9:.1f} GFLOP/s")

        body = """const int i = blockIdx.x * 256 + t;
          if (i < n) ((float*)out)[i] = fmaxf(((float*)out)[i] * 2 + 1, 0);"""
        seconds = cpu_seconds(load(kernel(body)), [out, count], count // 256, 256, 0)
        print(f"pointwise: {count / seconds / 1e6:.0f} million elements/s")


if __name__ == "__main__":
    main()
