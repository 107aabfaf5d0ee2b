"""A run on the CPU has its caller's floating-point mode, and nothing else depends on that."""

import contextlib
import ctypes
import platform

import numpy as np
import pytest

import detfuse

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="sets bits of MXCSR")

FLUSH_TO_ZERO, DENORMALS_ARE_ZERO, ROUND_UP = 0x8000, 0x40, 0x4000
MODES = [FLUSH_TO_ZERO, DENORMALS_ARE_ZERO, ROUND_UP]
FOLDED = b"""graph @g(%x: f32[1,16,h,w]) {
  %unit = random 1 0.1 : f32[16,16,3,3]
  %tiny = constant 1e-38 : f32[]
  %w = mul(%unit, %tiny)
  %y = conv(%x, %w)
  return %y
}"""
CONV = b"""graph @g(%x: f32[1,16,h,w]) {
  %w = random 1 0.1 : f32[16,16,3,3]
  %y = conv(%x, %w)
  return %y
}"""
libm = ctypes.CDLL("libm.so.6")


def current_mode():
    mode = (ctypes.c_uint32 * 2)()  # The x87's control word, and MXCSR.
    libm.fegetmode(mode)
    return mode


@contextlib.contextmanager
def mode_with(bits):
    usual, wanted = current_mode(), current_mode()
    wanted[1] |= bits
    libm.fesetmode(wanted)
    try:
        yield
        assert current_mode()[1] & sum(MODES) == bits
    finally:
        libm.fesetmode(usual)


def image(side, scale):
    return (np.random.default_rng(0).standard_normal((1, 16, side, side)) * scale).astype("f")


@pytest.mark.parametrize("bits", MODES)
def test_bits_follow_the_caller_and_not_the_threads(bits):
    one, three = (detfuse.compile(CONV, device="cpu", threads=n) for n in (1, 3))
    x = image(96, 1e-38)
    usual = three(x).tobytes()
    with mode_with(bits):
        wanted, got = one(x).tobytes(), {three(x).tobytes() for _ in range(3)}
    assert got == {wanted} and wanted != usual
    assert three(x).tobytes() == usual


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_compilation_is_the_same_in_any_mode(device):
    x = image(6, 1e30)
    wanted = detfuse.compile(FOLDED, device=device)(x)
    with mode_with(sum(MODES)):
        model = detfuse.compile(FOLDED, device=device)
    assert wanted.all() and model(x).tobytes() == wanted.tobytes()


def test_the_simulated_gpu_has_its_own_mode():
    model, x = detfuse.compile(CONV, device="sim"), image(6, 1e-38)
    with mode_with(sum(MODES)):
        got = model(x)
    assert got.tobytes() == model(x).tobytes()
