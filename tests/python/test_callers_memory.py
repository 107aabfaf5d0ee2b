"""Outputs that share memory with inputs, or with each other."""

import numpy as np
import pytest

import detfuse

STEP = b"""graph @g(%x: f32[1,8,h,w]) {
  %w = random 1 0.1 : f32[8,8,3,3]
  %c = conv(%x, %w) {pads=[1,1,1,1]}
  %state = tanh(%c)
  %sum = add(%c, %x)
  return %state, %sum
}"""
X = np.random.default_rng(0).standard_normal((1, 8, 9, 10), np.float32)


@pytest.fixture(scope="module", params=["cpu", "sim", "artifact"])
def model(request, tmp_path_factory):
    if request.param != "artifact":
        return detfuse.compile(STEP, device=request.param)
    path = tmp_path_factory.mktemp("saved") / "STEP.DFA"
    detfuse.compile(STEP, device="sim").save(path)
    return detfuse.compile(path, device="sim")


VIEWS = {
    "in place": lambda it: (it[:, :8], it[:, :8], it[:, 8:16]),
    "reversed": lambda it: (it[:, :8], it[:, 8:16], it[:, 7::-1, ::-1]),
    "across both": lambda it: (it[:, 4:12], it[:, :8], it[:, 8:16]),
    "channel slices": lambda it: (it[:, :8], it[:, 8:16], it[:, 16:]),
    "interleaved": lambda it: (it[:, 0::3], it[:, 1::3], it[:, 2::3]),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("views", VIEWS)
def test_outputs_in_the_inputs_buffer_are_right(model, views, channels_last):
    buffer = np.zeros((1, 9, 10, 24), "f").transpose(0, 3, 1, 2)
    x, *out = VIEWS[views](buffer if channels_last else buffer.copy())
    x[...] = X
    model.run([x], out=out)
    for got, wanted in zip(out, model(X), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_outputs_that_share_an_element_are_refused(model):
    buffer = np.zeros((1, 15, 9, 10), "f")
    with pytest.raises(detfuse.InvalidError, match='output "sum" overlaps output "state"'):
        model.run([X], out=[buffer[:, :8], buffer[:, 7:]])
    assert not buffer.any()
