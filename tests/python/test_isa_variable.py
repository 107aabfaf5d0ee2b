"""DETFUSE_ISA caps the instruction set of a program that embeds the compiler."""

import numpy as np
import pytest

import detfuse

RELU = b"graph @g(%x: f32[9]) { %y = relu(%x) return %y }"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "relu.dfir").write_bytes(RELU)
    return tmp_path / "relu.dfir"


@pytest.mark.parametrize("name", ["portable", "avx2", "avx2-vnni", "avx512-no-vnni", "avx512"])
def test_it_takes_each_name_that_the_command_does(name, model, monkeypatch):
    monkeypatch.setenv("DETFUSE_ISA", name)
    x = np.arange(-4, 5, dtype=np.float32)
    assert np.array_equal(detfuse.compile(model, device="cpu")(x), np.maximum(x, 0))


def test_another_name_is_refused_with_the_list(model, monkeypatch):
    monkeypatch.setenv("DETFUSE_ISA", "sse9")
    with pytest.raises(detfuse.Error, match="must be one of .*portable, avx2"):
        detfuse.compile(model, device="cpu")
