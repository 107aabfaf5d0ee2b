"""Products of two computed tensors, at sizes that only a call gives, against NumPy in float64."""

import numpy as np
import pytest

import detfuse

TOLERANCES = {"fp32": 1e-5, "tf32": 3e-3, "fp16": 3e-3}
TARGETS = [("cpu", (), "fp32"), ("sim", "sm_75", "fp16"), ("sim", "sm_80", "fp32")]
TARGETS += [("sim", "sm_80", "tf32"), ("sim", "sm_90a", "fp16")]
# Batch, rows, depth and columns: about the ends of vectors, tiles and slices, and each of them 0.
SIZES = [(2, 5, 7, 3), (1, 65, 33, 66), (3, 1, 1, 1), (2, 3, 2051, 5), (2, 16, 32, 8)]
SIZES += [(0, 5, 7, 3), (2, 0, 7, 3), (2, 5, 0, 3), (2, 5, 7, 0)]


def check(model, a, b, tolerance):
    got, expected = model(a, b), a.astype(np.float64) @ b
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, 0, tolerance * np.abs(expected).max(initial=0))


def compiled(left, right, device, arch, precision):
    text = f"graph @g(%a: f32[{left}], %b: f32[{right}]) {{ %y = matmul(%a, %b) return %y }}"
    model = detfuse.compile(text.encode(), device=device, arch=arch, precision=precision)
    tiled = (
        "conv_packed" if device == "cpu" else "conv_tiled" if precision == "fp32" else "conv_mma"
    )
    assert f"_{tiled}:" in model.explain()
    return model


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("device, arch, precision", TARGETS)
def test_one_compilation_takes_every_size_and_stride(device, arch, precision):
    model = compiled("n,m,k", "n,k,p", device, arch, precision)
    for n, m, k, p in SIZES:
        check(model, noise(n, m, k), noise(n, k, p), TOLERANCES[precision])
    check(model, noise(7, 5, 2).T, noise(2, 7, 9)[::-1, :, 1::2], TOLERANCES[precision])


@pytest.mark.parametrize("device, arch, precision", [TARGETS[0], TARGETS[-1]])
@pytest.mark.parametrize(
    "left, right, calls",
    [
        ("n,m,k", "k,p", [((2, 5, 11), (11, 9)), ((2, 5, 0), (0, 9))]),
        ("m,k", "n,k,p", [((5, 11), (3, 11, 9))]),
        (
            "a,1,c,m,k",
            "b,d,k,p",
            [((2, 1, 3, 5, 4), (2, 1, 4, 6)), ((1, 1, 1, 5, 4), (2, 3, 4, 6))],
        ),
    ],
)
def test_batches_broadcast(left, right, calls, device, arch, precision):
    model = compiled(left, right, device, arch, precision)
    for a, b in calls:
        check(model, noise(*a), noise(*b), TOLERANCES[precision])
