"""Results whose length only the data can tell."""

import numpy as np
import pytest
from cli_harness import assert_close
from small_detector import MOST_KEPT, blank, busy, detector, expected

import detfuse

PICK = b"graph @g(%x: f32[n], %at: i64[m]) { %y = gather(%x, %at) return %y }"


@pytest.fixture(scope="module", params=["cpu", "sim"])
def model(request):
    return detfuse.compile(detector().SerializeToString(), device=request.param)


def test_results_have_their_true_shapes(model):
    for inputs in [busy(), blank(), busy(9, 5), blank(1, 1), busy()]:
        for got, wanted in zip(model(inputs), expected(inputs), strict=True):
            assert_close(got, wanted)
    assert model(blank())["places"].base is None  # It holds no memory for the bound.


def test_a_result_on_the_host_has_no_gaps():
    text = b"""graph @g(%x: f32[3,3]) {
        %rows = nonzero(%x) {count=k}
        %y = transpose(%rows) {perm=[1,0]}
        return %y
    }"""
    assert detfuse.compile(text, device="cpu")(1 - np.eye(3, dtype="f4")).flags.c_contiguous


def test_ports_tell_which_axes_are_bounded(model):
    assert [it.bounded for it in (*model.inputs, *model.outputs)] == [(), (0,), (0,), (1,)]
    assert model.output_shapes(busy()) == [(MOST_KEPT, 6), (MOST_KEPT, 4), (1, 42)]
    assert model.output_shapes(busy(2, 3)) == [(6, 6), (6, 4), (1, 6)]


def test_given_outputs_hold_the_results_in_their_corners(model):
    ports = zip(model.output_shapes(busy()), model.outputs, strict=True)
    out = [np.zeros(shape, port.dtype, order="F") for shape, port in ports]
    for got, room, wanted in zip(model.run(busy(), out), out, expected(busy()), strict=True):
        assert_close(got, wanted)
        assert np.shares_memory(got, room)
    assert all(a is b for a, b in zip(model.run(blank(), out, wait=False), out, strict=True))
    assert model.result_shapes() == [(0, 6), (0, 4), (1, 0)]
    with pytest.raises(detfuse.InvalidError, match=r"may be as large as i64\[1,42\]"):
        model.run(busy(), [*out[:2], out[2][:, :41]])
    with pytest.raises(detfuse.InvalidError, match="its last run failed"):
        model.result_shapes()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_an_index_out_of_range_fails_that_call_alone(device):
    pick, x = detfuse.compile(PICK, device=device), np.float32([5, 6, 7])
    with pytest.raises(detfuse.InvalidError, match="out of range"):
        pick(x, np.int64([0, 3]))
    assert pick(x, np.int64([-1, 0])).tolist() == [7, 5]
