"""Ordinary CUDA C++, as both of NVRTC's code generators compile it."""

import math
from collections.abc import Callable
from importlib.metadata import distribution

import numpy as np
import pytest
from sim_harness import Array, compile_cuda, download, get, gpu, ints, kernel, launch, load, run

# sm_100 and later get their PTX from a newer LLVM.
pytestmark = pytest.mark.parametrize("arch", [75, 120])

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exp": np.exp, "log": np.log, "log1p": np.log1p, "expm1": np.expm1, "sin": np.sin,
    "cos": np.cos, "tan": np.tan, "atan": np.arctan, "tanh": np.tanh, "cbrt": np.cbrt,
    "sqrt": np.sqrt, "erf": np.vectorize(math.erf), "floor": np.floor, "rint": np.rint,
    "Power": lambda x: x**1.5, "Modulo": lambda x: np.fmod(x, 0.75),
}  # fmt: skip


@pytest.mark.parametrize(("ctype", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_math_library(arch: int, ctype: str, dtype: type[np.float64]) -> None:
    calls = "".join(f"out[{i} * 96 + t] = {name}(x[t]);" for i, name in enumerate(FUNCTIONS))
    source = f"""using T = {ctype};
      __device__ T Power(T x) {{ return pow(x, T(1.5)); }}
      __device__ T Modulo(T x) {{ return fmod(x, T(0.75)); }}
      extern "C" __global__ void k(T* out, const T* x) {{ const int t = threadIdx.x; {calls} }}"""
    x = np.concatenate([np.linspace(-9, 9, 80), np.geomspace(1e3, 1e22, 16)]).astype(dtype)
    out = run(compile_cuda(source, arch), np.zeros((16, 96), dtype), x, arch=arch, block=96)
    with np.errstate(all="ignore"):
        expected = np.array([f(x.astype(np.float64)) for f in FUNCTIONS.values()]).astype(dtype)
    np.testing.assert_allclose(out, expected, rtol=5 * float(np.finfo(dtype).eps))


def test_half_headers(arch: int) -> None:
    include = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    body = """const __half2 h = __floats2half2_rn(t, -t);
      const __half2 r = __hmax2(__hfma2(h, h, h), __habs2(h)) + __hgt2(h, __lowhigh2highlow(h));
      const __nv_bfloat16 b = __float2bfloat16(t) * __float2bfloat16(2);
      out[t] = __half2int_rn(r.x) + __half2int_rn(r.y) + int(__bfloat162float(b));"""
    prelude = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
    out = run(kernel(body, arch, f"-I{include}", prelude=prelude), ints(32), 0, arch=arch)
    assert out.tolist() == [t * t + t + (t > 0) + max(t * t - t, t) + 2 * t for t in range(32)]


@pytest.mark.parametrize("flag", ["-lineinfo", "-G"])
def test_divergent_loops_calls_and_switches(arch: int, flag: str) -> None:
    prelude = """__constant__ short table[4] = {3, -5, 7, 11};
      __device__ int seed = 100; __device__ int* pointer = &seed;
      struct Pair { int steps; long long peak; };
      __device__ __noinline__ Pair Collatz(long long x) {
        Pair p{0, x};
        for (; x != 1; ++p.steps) { x = x % 2 ? 3 * x + 1 : x / 2; p.peak = max(p.peak, x); }
        return p;
      }"""
    body = """int v = 0;
      switch (t % 6) {
        case 0: v = Collatz(t + 1).steps; break;
        case 1: v = Collatz(t).peak; break;
        case 2: v = table[t / 6 % 4]; break;
        case 3: v = *pointer; break;
        case 4: return;
        default: v = (__int128)t * 0x7fffffffffffffff / (n + 2) >> 60;
      }
      __syncthreads();
      out[t] = v;"""

    def expected(t: int) -> int:
        path = [max(t + (t % 6 == 0), 1)]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        wide = t * (2**63 - 1) // 3 >> 60
        return [len(path) - 1, max(path), [3, -5, 7, 11][t // 6 % 4], 100, t, wide][t % 6]

    ptx = kernel(body, arch, flag, "--device-int128", prelude=prelude)
    assert run(ptx, ints(70), 1, arch=arch, block=70).tolist() == list(map(expected, range(70)))


def test_jump_table_and_scoped_labels(arch: int) -> None:
    prelude = """__device__ int Pick(int i) {
        asm("{ T: .branchtargets A, B; brx.idx %0, T; A: mov.u32 %0, 7; bra E;"
            "B: mov.u32 %0, 9; E: }" : "+r"(i));
        return i;
      }"""
    ptx = kernel("out[t] = Pick(t & 1) * 10 + Pick(t >> 1);", arch, prelude=prelude)
    assert run(ptx, ints(4), 0, arch=arch, block=4).tolist() == [77, 97, 79, 99]


@pytest.mark.parametrize("qualifier", ["", "const __grid_constant__"])
def test_indexed_struct_parameter(arch: int, qualifier: str) -> None:
    source = f"""struct Arguments {{ long long v[9]; }};
      extern "C" __global__ void k(char first, {qualifier} Arguments a) {{
        ((long long*)a.v[8])[threadIdx.x] = a.v[7 - threadIdx.x] + first; }}"""
    with gpu(arch):
        out = get("cuMemAlloc_v2", 64)
        values = np.array([*(i << 40 for i in range(8)), out], np.int64)
        launch(load(compile_cuda(source, arch)), [1, values.tobytes()], block=8)
        assert (download(out, 8, np.int64) == values[7::-1] + 1).all()


def test_three_dimensional_indices(arch: int) -> None:
    body = """const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
      int lane; asm("mov.u32 %0, %%laneid;" : "=r"(lane));
      out[block * 105 + thread] += 1000 * lane;"""
    out = run(kernel(body, arch), ints(2520), 0, arch=arch, grid=(2, 3, 4), block=(3, 5, 7))
    assert (out == ints(2520) + 1000 * (ints(2520) % 105 % 32)).all()


def test_warp_and_block_collectives(arch: int) -> None:
    body = """out += 8 * t;
      out[0] = __shfl_up_sync(~0u, t, 3, 8);
      out[1] = __shfl_down_sync(~0u, t, 5, 16);
      out[2] = __shfl_sync(~0u, t, 9, 4) + __shfl_xor_sync(~0u, t, 6);
      out[3] = __ballot_sync(~0u, t % 32 < 5);
      out[4] = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t != 40);
      out[5] = __popc(__match_any_sync(~0u, t / 4));
      out[6] = __syncthreads_count(t % 3 == 0);
      out[7] = __syncthreads_or(t == 63) + 2 * __syncthreads_and(t < 63);"""
    out = run(kernel(body, arch), ints(512), 0, arch=arch, block=64).reshape(64, 8)
    for t, row in enumerate(out.tolist()):
        shuffles = [t - 3 * (t % 8 >= 3), t + 5 * (t % 16 < 11), t // 4 * 4 + 1 + (t ^ 6)]
        assert row == [*shuffles, 31, 1 if t >= 32 else 2, 4, 22, 1]


def test_atomics_across_blocks(arch: int) -> None:
    body = """extern __shared__ int total[];
      if (t == 0) *total = 0;
      __syncthreads();
      atomicAdd(total, t);
      atomicMin(out + 1, -t);
      atomicInc((unsigned*)out + 2, 6);
      atomicAdd((float*)out + 3, 1.0f);
      __syncthreads();
      if (t == 0) atomicAdd(out, *total);"""
    out = run(kernel(body, arch), 0 * ints(4), 0, arch=arch, grid=500, block=64, shared=4)
    assert [*out[:3], out.view(np.float32)[3]] == [500 * 2016, -63, 32000 % 7, 32000]


def test_spinning_threads_let_others_run(arch: int) -> None:
    body = """volatile int* turn = out;
      while (*turn != 39 - t) {}
      out[1] = out[1] * 3 + t; __threadfence(); *turn = 40 - t;"""
    out = run(kernel(body, arch), 0 * ints(2), 0, arch=arch, block=40)
    assert out.view(np.uint32).tolist() == [40, sum(t * 3**t for t in range(40)) % 2**32]


def test_printf(arch: int, capfd: pytest.CaptureFixture[str]) -> None:
    body = r'printf("%d %5.2f %s %lld%%\n", t, 1.5f, "text", -1LL << 40);'
    run(kernel(body, arch), ints(1), 0, arch=arch, block=2)
    assert capfd.readouterr().out == "".join(f"{t}  1.50 text {-1 << 40}%\n" for t in range(2))
