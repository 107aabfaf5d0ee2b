"""mma.sync, ldmatrix and cp.async, held against kernels made from CuTe and CUTLASS."""

import re

import numpy as np
import pytest
from sim_harness import compile_cutlass, encode, fails, operand, run


def gemms() -> bytes:
    return compile_cutlass("sim_cutlass_gemms.cu", 80)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("f16_k16", "m16n8k16.row.col.f32.f16"),
        ("f16_k8", "m16n8k8.row.col.f32.f16"),
        ("f16_sums", "m16n8k16.row.col.f16.f16"),
        ("bf16_k16", "m16n8k16.row.col.f32.bf16"),
        ("bf16_k8", "m16n8k8.row.col.f32.bf16"),
        ("tf32_k8", "m16n8k8.row.col.f32.tf32"),
        ("tf32_k4", "m16n8k4.row.col.f32.tf32"),
        ("f16_x4", "ldmatrix.sync.aligned.x4.m8n8"),
        ("f16_x2_x1", "ldmatrix.sync.aligned.x1.m8n8"),
        ("f16_x4_trans", "ldmatrix.sync.aligned.x4.trans"),
        ("f16_x2_x1_trans", "ldmatrix.sync.aligned.x1.trans"),
    ],
)
def test_cute_tile_product(name: str, instruction: str) -> None:
    assert instruction in gemms().decode().split(f".entry {name}(")[1].split(".entry")[0]
    a, b = operand(1, 32, 32), operand(2, 32, 32)
    c = np.zeros((32, 32), np.float16 if name == "f16_sums" else np.float32)
    c = run(gemms(), c, encode(a, name), encode(b, name), name=name, block=128)
    np.testing.assert_array_equal(c, a @ b.T)


def test_tf32_ignores_the_low_13_bits() -> None:
    a = np.full((32, 32), 1 + 2.0**-10 + 2.0**-11 + 2.0**-12, np.float32)
    c = run(gemms(), np.zeros_like(a), a, np.eye(32, dtype=np.float32), name="tf32_k8", block=128)
    assert (c == 1 + 2.0**-10).all()


def test_f16_of_all_magnitudes_passes_through_mma() -> None:
    halves = np.arange(1 << 16, dtype=np.uint16)[::61][:1024].view(np.float16).reshape(32, 32)
    a = np.where(np.isfinite(halves), halves, np.float16(0))
    c = np.zeros((32, 32), np.float32)
    c = run(gemms(), c, a, np.eye(32, dtype=np.float16), name="f16_k16", block=128)
    np.testing.assert_array_equal(c, a)


def run_pipelined(ptx: bytes, m: int = 200, n: int = 136, k: int = 168) -> None:
    a, b = operand(3, m, k), operand(4, n, k)
    arguments = (np.zeros((m, n), np.float32), encode(a, "f16"), encode(b, "f16"), m, n, k)
    grid = (-(-m // 128), -(-n // 128))
    c = run(ptx, *arguments, name="pipelined", grid=grid, block=128, shared=48 << 10)
    np.testing.assert_array_equal(c, a @ b.T)


def test_cutlass_pipelined_gemm_with_ragged_edges() -> None:
    run_pipelined(gemms())


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (rb"cp.async.wait_group \d;", b"", "cp.async that .* has not waited for"),
        (rb"cp.async.wait_group 1;", b"cp.async.wait_group 2;", "has not waited for"),
        (rb"cp.async.commit_group;", b"", "has not waited for"),
        (rb"bar.sync\s+0;", b"", "shared-memory race"),
    ],
)
def test_damaged_cutlass_gemm_is_reported(pattern: bytes, replacement: bytes, report: str) -> None:
    damaged, count = re.subn(pattern, replacement, gemms())
    assert count > 0
    with fails(719, report):
        run_pipelined(damaged)
