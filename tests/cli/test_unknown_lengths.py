"""The command and its debugging tools, on models whose results have a length that the data tell."""

import json
import re
import subprocess

import numpy as np
import pytest
import small_detector
from cli_harness import (
    BUILD,
    DEVICE,
    DEVICES,
    HAS_LLVM,
    Case,
    assert_close,
    detfuse,
    model,
    node,
    noise,
)
from small_detector import OUTPUTS, blank, busy, detector

CPU = "cpu" if HAS_LLVM else DEVICE
PLANTED = {"command": "detfuse_planted", "env": {"DETFUSE_PLANT": "fold"}}
needs_plants = pytest.mark.skipif(not (BUILD / "detfuse_planted").exists(), reason="no test build")


@pytest.mark.parametrize("inputs", [busy(), blank()], ids=["busy", "blank"])
@pytest.mark.parametrize("device", DEVICES)
def test_files_have_the_true_shapes(tmp_path, device, inputs):
    got = Case(tmp_path, detector(), inputs).run("--check", device=device)
    for name, wanted in zip(OUTPUTS, small_detector.expected(inputs), strict=True):
        assert_close(got[name], wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_an_index_out_of_range_fails_a_run_and_a_bench(tmp_path, device):
    inputs = {"x": noise(4, 3), "at": np.int64([1, 4])}
    case = Case(tmp_path, model([node("Gather", "x,at")], inputs), inputs)
    assert "out of range" in case.refusal(device=device)
    said = detfuse("bench", case.model, *case.inputs, "--device", device, status=1).stderr
    assert "out of range" in said


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_profile_counts_the_rows_that_there_are(tmp_path, device):
    case = Case(tmp_path, detector(), busy(4, 4))
    words = [case.model, *case.inputs, "--device", device, "--profile", "--json"]
    head = json.loads(detfuse("bench", *words).stdout)["kernels"]
    head = next(it for it in head if "tanh" in it["ops"])
    kept = len(small_detector.expected(busy(4, 4))[0])
    assert kept < small_detector.MOST_KEPT and head["flops"] == kept * 6 * (2 * 13 + 1)


def test_explain_lists_the_counts_and_a_dump_replays(tmp_path):
    case = Case(tmp_path, detector(), busy())
    listing = detfuse("explain", case.model, *case.inputs, "--arch=sm_80").stdout
    assert re.search(r"Counts, .*\n  (\w+): from .* at most h\*w\n(.*\n)*  \w+: .* min\(", listing)
    got = case.run("--dump-dir", tmp_path / "dump", "--tune", "--shortlist=1")
    assert "Counts, " in (tmp_path / "dump/plan.txt").read_text()
    subprocess.run([tmp_path / "dump/replay.sh"], check=True, capture_output=True)
    assert_close(np.load(tmp_path / "dump/replayed/boxes.npy"), got["boxes"])


def close_calls(tail, spread=3e-7):
    """A folded batch norm rounds otherwise than ref, and all its scores are nearly 1."""
    nodes = [
        node("Conv", "x,w", "a", name="stem"),
        node("BatchNormalization", "a,scale,shift,mean,variance", "b", name="norm"),
        node("Reshape", "b,flat", "scores"),
        *tail,
        node("Gather", "table,picked"),
    ]
    weights = {"w": noise(1, 8, 1, 1), "table": noise(256, 3), "flat": np.int64([-1])}
    weights |= {"scale": np.float32([0.7]), "mean": np.float32([0.3]), "variance": np.float32([3])}
    x = noise(1, 8, 16, 16)
    sums = np.einsum("c,nchw->nhw", weights["w"].ravel(), x)
    x[:, 0] += (2 + spread * noise(1, 16, 16) - sums) / weights["w"][0, 0, 0, 0]
    weights |= {"shift": np.float32([1 - 0.7 * 1.7 / np.sqrt(3 + 1e-5)])}
    weights |= {"one": np.float32(1), "zero": np.int64([0]), "k": np.int64([40])}
    return model(nodes, {"x": x}, weights), {"x": x}


def ranked():
    top = node("TopK", "scores,k", "best", name="choice")
    top.output.append("picked")
    return [top]


def thresholded():
    return [
        node("Greater", "scores,one", "sure"),
        node("NonZero", "sure", "places", name="choice"),
        node("Squeeze", "places,zero", "picked"),
    ]


@pytest.mark.parametrize("tail", [ranked, thresholded])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_near_tie_is_named_and_blames_no_kernel(tmp_path, device, tail):
    case = Case(tmp_path, *close_calls(tail()))
    said = case.call("--check", device=device).stdout
    assert re.search(r'"choice" met a near-tie.*\ncheck passed', said)
    ours, refs = case.run(device=device)["y"], case.run(device="ref")["y"]
    assert not np.array_equal(ours, refs)
    said = detfuse("bisect", case.model, *case.inputs, "--device", device, status=1).stderr
    assert "nothing to bisect" in said


@needs_plants
@pytest.mark.parametrize("tail", [ranked, thresholded])
def test_a_fault_before_a_selection_is_no_near_tie(tmp_path, tail):
    proto, inputs = close_calls(tail(), spread=1)
    proto.graph.output.add().name = "scores" if tail is ranked else "places"
    case = Case(tmp_path, proto, inputs)
    said = case.call("--check", device=CPU, status=1, **PLANTED)
    assert "near-tie" not in said.stdout and "Rounding" not in said.stderr
    found = (
        r'first kernel to leave ref is .*"stem"' if tail is ranked else r"its shape is \[\d+,3\]"
    )
    assert re.search(found, said.stderr)

    words = [case.model, *case.inputs, "--device", CPU]
    assert "--disable=fold-batch-norm@norm " in detfuse("bisect", *words, **PLANTED).stdout
    small = tmp_path / "small.dfir"
    assert re.search(r" ops to [2-4] ", detfuse("reduce", *words, "-o", small, **PLANTED).stdout)


@needs_plants
def test_a_fault_behind_a_near_tie_is_still_named(tmp_path):
    head = [
        node("Unsqueeze", "rows,sides", "maps"),
        node("Conv", "maps,filter", "c", name="head"),
        node("BatchNormalization", "c,scale,shift,mean,variance"),
    ]
    proto, inputs = close_calls(ranked())
    del proto.graph.node[1]
    proto.graph.node[0].output[0], proto.graph.node[-1].output[0] = "b", "rows"
    more = model(head, {}, {"sides": np.int64([2, 3]), "filter": noise(1, 3, 1, 1)})
    proto.graph.MergeFrom(more.graph)
    del proto.graph.output[1]
    said = Case(tmp_path, proto, inputs).call("--check", device=CPU, status=1, **PLANTED)
    assert '"choice" met a near-tie' in said.stdout
    assert re.search(r'first kernel to leave ref is .*"head"', said.stderr)


DEFINED = """graph @g(%x: f32[n], %z: f32[m]) {
  let half = (n+1)/2
  let rest = n-half
  %a = slice(%x) {axis=0, start=half, count=rest}
  %at = nonzero(%z) {count=k}
  %y = neg(%a)
  return %y, %at
}"""


def test_definitions_and_counts_outlast_a_new_shape_a_cut_and_a_reduction(tmp_path):
    (source := tmp_path / "g.dfir").write_text(DEFINED)

    def printed(*flags):
        return detfuse("opt", source, "--passes=none", *flags).stdout

    assert "let" not in printed("--shape=x=7") and "f32[3]" in printed("--shape=x=7")
    assert "let half = (p+1)/2" in printed("--shape=x=p") and "{count=k}" in printed("--shape=x=p")
    assert "let" not in printed("--from=a")
    case = Case(tmp_path, source, {"x": noise(7), "z": noise(5).clip(0)})
    words = [source, *case.inputs, "--device", CPU, "-o", tmp_path / "small.dfir"]
    for kept in ["nonzero", "slice"]:
        assert "3 ops to 1 " in detfuse("reduce", *words, "--test", f"grep -q {kept}").stdout
