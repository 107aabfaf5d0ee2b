"""PyTorch's lazy bits, which DLPack does not carry."""

import itertools

import numpy as np
import pytest
import torch

import detfuse

BOTH = b"""graph @g(%a: f32[3], %b: f32[3]) {
  %sum = add(%a, %b)  %difference = sub(%a, %b)  return %sum, %difference }"""


def negative(value):
    tensor = torch.full([3], -value * 1j).conj().imag
    assert tensor.is_neg()
    return tensor


def plain(value):
    return torch.full([3], value)


def array(value):
    return np.full(3, value, np.float32)


@pytest.fixture(scope="module", params=["cpu", "sim"])
def both(request):
    return detfuse.compile(BOTH, device=request.param)


@pytest.mark.parametrize("a, b", list(itertools.product([negative, plain, array], repeat=2)))
def test_an_input_has_its_sign_beside_any_library(both, a, b):
    assert [it.tolist() for it in both(a(5.0), b(2.0))] == [[7] * 3, [3] * 3]


@pytest.mark.parametrize("library", [plain, array])
@pytest.mark.parametrize("position", [0, 1])
def test_a_negative_output_is_refused(both, library, position):
    out = [plain(0.0), array(0.0)]
    both.run([library(5.0), library(2.0)], out)
    assert [it.tolist() for it in out] == [[7] * 3, [3] * 3]
    out[position] = negative(0.0)
    with pytest.raises(TypeError, match=f"output {position} cannot be written in place.*negative"):
        both.run([library(5.0), library(2.0)], out)


def test_a_conjugate_is_refused_for_its_type(both):
    with pytest.raises(detfuse.InvalidError, match="input 1: its type"):
        both(array(1.0), torch.ones(3, dtype=torch.complex64).conj())
