"""Parts that select and gather: their true shapes, and the runs that they leave."""

import numpy as np
import pytest
from cli_harness import model, node, noise
from provider_harness import Pair, conv, image, needs_provider, on_images, settings
from small_detector import blank, busy, detector

pytestmark = needs_provider
LEFT = "left a run of part"


def run_detector(device, **options):
    pair = Pair(detector(), device, precision="fp32", **options)
    for inputs in [busy(), blank(), busy(9, 5), blank(1, 1)]:
        pair.check(inputs)
    return pair.ran()


def test_a_whole_detector_is_one_part_on_a_gpu(apart):
    ran = apart(run_detector, "cuda")
    assert ran["detfuse"] == 1 and ran["NonMaxSuppression"] == ran["MatMul"] == 0


def test_on_the_cpu_only_a_greedy_session_takes_counts():
    assert run_detector("cpu", greedy=True) == {"detfuse": 1}
    ran = run_detector("cpu")
    assert ran["NonZero"] == ran["NonMaxSuppression"] == 1


def run_corners(device):
    """`places` is cut along its inner axis. `maps` passes channels-last, cut along its rows."""
    nodes = [
        conv("x", "a"),
        node("Greater", "a,two", "large"),
        node("NonZero", "large", "places"),
        node("NonZero", "flags", "where"),
        node("Squeeze", "where,zero", "rows"),
        node("Gather", "a,rows", "maps", axis=2),
        node("Atan", "maps", "gate"),
        node("Relu", "maps", "kept"),
        node("Mul", "kept,gate"),
    ]
    weights = {"two": np.float32(2), "zero": np.int64([0])}
    flags = {"flags": noise(9) > 0}
    proto = on_images(nodes, weights, ["y", "places"], flags)
    pair = Pair(proto, device, greedy=True, precision="fp32").check(image() | flags)
    return pair.check({"x": image()["x"] * 0, "flags": np.zeros(9, bool)}).ran()


def test_a_result_that_is_cut_along_an_inner_axis(apart):
    for ran in run_corners("cpu"), apart(run_corners, "cuda"):
        assert (ran["detfuse"], ran["NonZero"], ran["Gather"]) == (2, 0, 0)


def run_bad_index(device):
    more = {"at": np.int64([0, -16, 15])}
    proto = on_images([conv("x", "a"), node("Gather", "a,at", axis=1)], more=more)
    pair = Pair(proto, device, settings(4), greedy=True, precision="fp32").check(image() | more)
    with pytest.raises(Exception, match="indices element out of data bounds"):
        pair.ours.run(None, image() | {"at": np.int64([0, 16, 1])})
    return pair.check(image() | more).ran()["Gather"]


def test_an_index_out_of_range_gives_onnx_runtimes_error(apart):
    assert run_bad_index("cpu") == apart(run_bad_index, "cuda") == 0


def test_scores_that_are_not_numbers_are_ranked_by_onnx_runtime(capfd):
    top = node("TopK", "x,k", "best")
    top.output.append("y")
    inputs = {"x": noise(3, 40)}
    proto = model([top], inputs, {"k": np.int64([9])})
    pair = Pair(proto, session_options=settings(1), greedy=True).check(inputs)
    assert LEFT not in capfd.readouterr().err
    inputs["x"][:, ::7] = np.nan
    assert pair.check(inputs).ran() == {"detfuse": 1} and LEFT in capfd.readouterr().err


def outer_sums(rows):
    """Each place that is found makes a row as long as `x`, so the bound is that length squared."""
    nodes = [
        node("NonZero", "x", "places"),
        node("Transpose", "places", "column"),
        node("Cast", "column", "numbers", to=1),
        node("Add", "numbers,x"),
    ]
    return model(nodes, {"x": noise(5)}, shapes={"x": [rows]})


def test_a_bound_that_is_too_large_leaves_the_run_or_the_count(capfd):
    sparse = {"x": np.float32(np.arange(40_000) % 15_000 == 7)}
    pair = Pair(outer_sums("n"), session_options=settings(1), greedy=True).check({"x": noise(5)})
    assert LEFT not in capfd.readouterr().err
    assert pair.check(sparse).ran() == {"detfuse": 1} and LEFT in capfd.readouterr().err
    ran = Pair(outer_sums(40_000), greedy=True).check(sparse).ran()
    assert (ran["NonZero"], ran["Add"]) == (1, 0)


def test_a_node_whose_guard_rests_on_a_count_is_left():
    """ONNX Runtime's mean of no rows is its own affair."""
    nodes = [
        node("NonZero", "x", "places"),
        node("Cast", "places", "numbers", to=1),
        node("ReduceMean", "numbers", axes=[1]),
    ]
    pair = Pair(model(nodes, {"x": noise(5)}), greedy=True).check({"x": noise(5)})
    assert pair.ran() == {"detfuse": 1, "ReduceMean": 1}


@pytest.mark.parametrize("step,taken", [(0.5, True), (0.1, False)])
def test_a_range_whose_steps_round_stays(step, taken):
    nodes = [
        node("Size", "x", "size"),
        node("Cast", "size", "end", to=1),
        node("Range", "start,end,step"),
    ]
    inputs, weights = {"x": noise(9000)}, {"start": np.float32(0), "step": np.float32(step)}
    pair = Pair(model(nodes, inputs, weights, shapes={"x": ["n"]}), greedy=True)
    assert ("Range" not in pair.check(inputs).ran()) == taken
