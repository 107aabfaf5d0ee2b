"""`run --check`, `bisect` and `reduce` on faults that are planted in a test build."""

import re
import shlex
import subprocess

import numpy as np
import onnx
import pytest
from cli_harness import (
    BUILD,
    DEVICE,
    HAS_LLVM,
    Case,
    detfuse,
    exported,
    model,
    needs_llvm,
    node,
    noise,
    small_conv,
)

needs_plants = pytest.mark.skipif(not (BUILD / "detfuse_planted").exists(), reason="no test build")


def detector():
    """Each of the three faults has one place to strike, among 16 ops."""
    weights = {
        "w0": noise(16, 3, 3, 3) / 4,
        "w1": noise(16, 16, 1, 1) / 3,
        "w2": noise(12, 8, 1, 1) / 2,
    }
    weights |= {
        "w3": noise(4, 12, 1, 1) / 3,
        "w4": noise(16, 16, 3, 3) / 9,
        "b0": noise(16),
        "b3": noise(4),
    }
    weights |= {name: noise(16, seed=i) ** 2 + 0.5 for i, name in enumerate(["s", "o", "m", "v"])}
    weights |= {name: np.array([it]) for name, it in {"i0": 0, "i2": 2, "i3": 3, "i9": 99}.items()}
    nodes = [
        node("Conv", "image,w0,b0", "a", name="stem", pads=[1] * 4),
        node("Relu", "a", "b", name="stem/relu"),
        node("Conv", "b,w1", "c", name="block/conv"),
        node("BatchNormalization", "c,s,o,m,v", "d", name="block/norm"),
        node("Add", "d,b", "e", name="block/add"),
        node("Tanh", "e", "f", name="block/tanh"),
        node("Slice", "f,i0,i9,i3,i2", "g", name="thin/slice"),
        node("Conv", "g,w4", "h", name="thin/conv", strides=[1, 2], pads=[1] * 4),
        node("Conv", "h,w2", "i", name="head/grouped", group=2),
        node("Sigmoid", "i", "j", name="head/gate"),
        node("Mul", "i,j", "k", name="head/mul"),
        node("MaxPool", "k", "l", name="head/pool", kernel_shape=[2, 1]),
        node("Conv", "l,w3,b3", "n", name="head/predict"),
        node("Softmax", "n", "y", name="head/scores", axis=1),
    ]
    inputs = {"image": noise(1, 3, 12, 48)}
    return model(nodes, inputs, weights), inputs


CPU = "cpu" if HAS_LLVM else DEVICE
PLANTS = {
    "fold": ("fold-batch-norm@block/norm", "block/conv", CPU),
    "lanes": ("lanes@head/grouped", None, DEVICE),
    "stride": ("conv_winograd@thin/conv", "thin/conv", "cpu"),
}


@needs_plants
@needs_llvm
@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_fault_is_named_pinned_and_reduced(plant, tmp_path, monkeypatch):
    rewrite, source, device = PLANTS[plant]
    monkeypatch.setenv("DETFUSE_PLANT", plant)
    case, planted = Case(tmp_path, *detector()), {"command": "detfuse_planted"}
    case.call("--check", device=device)

    said = case.call("--check", device=device, status=1, **planted).stderr
    kernel = rf'first kernel to leave ref is k\d+_.*"{source}".*\n.*worst element \['
    assert re.search(kernel if source else "MISALIGNED", said), said

    words = [case.model, *case.inputs, "--device", device]
    found = detfuse("bisect", *words, **planted).stdout
    assert f"--disable={rewrite}  (the result is then right)" in found
    assert re.search(r"^-.*\n(.*\n)*\+", found, re.M)
    case.call("--check", f"--disable={rewrite}", device=device, **planted)

    small = tmp_path / "small.dfir"
    replay = detfuse("reduce", *words, "-o", small, **planted).stdout.split("Replay: ")[1]
    text = small.read_text()
    assert 1 <= len(re.findall(r"= \w+\(", text)) <= 5
    monkeypatch.chdir(tmp_path)
    assert said[:20] in detfuse(*shlex.split(replay)[1:], status=1, **planted).stderr
    detfuse(*shlex.split(text.splitlines()[0])[2:])


@needs_plants
@needs_llvm
def test_a_fault_in_merging_a_pooler_is_found_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("DETFUSE_PLANT", "pyramid")
    case = Case(tmp_path, *exported("torchvision_pooler.traced")[:2])
    planted, words = {"command": "detfuse_planted"}, [case.model, *case.inputs, "--device=cpu"]
    case.call("--check", device="cpu")
    said = case.call("--check", device="cpu", status=1, **planted).stderr
    assert re.search(r"first kernel to leave ref is k\d+_roi_align", said), said

    found = detfuse("bisect", *words, **planted).stdout
    (flag,) = re.findall(r"(--disable=pyramid@\S+)  \(the result is then right", found)
    assert "The IR after pyramid" in found
    case.call("--check", flag, device="cpu", **planted)


@needs_plants
@needs_llvm
def test_a_later_fault_is_not_laid_on_the_pooler(tmp_path, monkeypatch):
    monkeypatch.setenv("DETFUSE_PLANT", "fold")
    path, inputs, expected = exported("torchvision_pooler.traced")
    proto, channels = onnx.load(path), expected["out0"].shape[1]
    for name, x in {"w": noise(3, channels, 1, 1), "v": noise(3) ** 2 + 2}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    proto.graph.node.append(node("Conv", "out0,w", "c", name="head"))
    proto.graph.node.append(node("BatchNormalization", "c,v,v,v,v"))
    proto.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info("y"))
    case = Case(tmp_path, proto, inputs)
    said = case.call("--check", device="cpu", status=1, command="detfuse_planted").stderr
    assert re.search(r'first kernel to leave ref is k\d+_conv.*"head"', said), said


@needs_plants
@needs_llvm
def test_a_crash_is_a_fault_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("DETFUSE_PLANT", "crash")
    case = Case(tmp_path, *detector())
    words = [case.model, "--device=cpu"]
    found = detfuse("bisect", *words, command="detfuse_planted").stdout
    assert "it crashes" in found and "--disable=fold-batch-norm@block/norm  (the result" in found
    said = detfuse("reduce", *words, "-o", tmp_path / "r.dfir", command="detfuse_planted").stdout
    assert " ops to 2 in " in said and "it crashes" in said


def test_a_right_model_has_nothing_to_hunt(tmp_path):
    case = Case(tmp_path, *small_conv())
    for words in [["bisect"], ["reduce", "-o", tmp_path / "r.dfir"]]:
        said = detfuse(*words, case.model, *case.inputs, "--device", CPU, status=1).stderr
        assert "agrees with ref" in said
    assert (
        "choose another"
        in detfuse("bisect", case.model, *case.inputs, "--device=ref", status=1).stderr
    )
    assert (
        "exit status 1"
        in detfuse("reduce", case.model, "--test=false", "-o", tmp_path / "r.dfir", status=1).stderr
    )
    assert not [*tmp_path.glob("r.*")]


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_users_command_decides(symbolic, tmp_path):
    case, small = (
        Case(tmp_path, *(small_conv() if symbolic else detector())),
        tmp_path / "it's small.dfir",
    )
    op = "relu" if symbolic else "max_pool"
    detfuse("reduce", case.model, "--test", f"grep -q '{op}('", "-o", small)
    assert re.findall(r"= (\w+)\(", small.read_text()) == [op]
    assert [np.load(it).size for it in tmp_path.glob("it's*.npy")] == ([] if symbolic else [1])
    subprocess.run([BUILD / "detfuse", "opt", small], check=True, capture_output=True)


def test_overflow_is_laid_to_the_precision(tmp_path):
    inputs = {"x": noise(1, 8, 2, 2) * 1e6}
    case = Case(tmp_path, model([node("Conv", "x,w")], inputs, {"w": noise(8, 8, 1, 1)}), inputs)
    assert '"x" overflow f16' in case.refusal("--check", "--precision=fp16")
    found = detfuse(
        "bisect", case.model, *case.inputs, "--device", DEVICE, "--precision=fp16"
    ).stdout
    assert "No rewrite is at fault" in found and "--precision=fp32" in found


def test_one_rewrite_can_be_turned_off(tmp_path):
    case = Case(tmp_path, *detector())
    ops = [
        op for it in case.kernels("--disable=cse,fold-batch-norm@block/norm") for op in it["ops"]
    ]
    assert "batch_norm" in ops
    assert '"block/norm"' in case.refusal("--disable=fuse@block/nrm")


@needs_plants
@pytest.mark.parametrize("flag", ["--exclude=head/*", "--disable=lanes@head/predict"])
def test_what_was_ruled_out_goes_with_its_node(flag, tmp_path, monkeypatch):
    monkeypatch.setenv("DETFUSE_PLANT", "fold")
    case, planted = Case(tmp_path, *detector()), {"command": "detfuse_planted"}
    said = detfuse(
        "reduce", case.model, "--device", CPU, flag, "-o", tmp_path / "r.dfir", **planted
    ).stdout
    assert " ops to 2 in " in said
    replay = shlex.split(said.split("Replay: ")[1])[1:]
    assert "check failed" in detfuse(*replay, status=1, **planted).stderr


def test_a_mistake_in_the_flags_is_not_hunted(tmp_path):
    case = Case(tmp_path, *small_conv())
    assert (
        "4 axes" in detfuse("bisect", case.model, *case.inputs, "--strides=x=1,2", status=1).stderr
    )


def test_an_interrupted_search_keeps_its_best(tmp_path):
    case, count = Case(tmp_path, *detector()), tmp_path / "count"
    test = f"echo >> {count}; [ $(wc -l < {count}) -lt 3 ] || kill -INT $PPID; true"
    done = detfuse("reduce", case.model, "--test", test, "-o", tmp_path / "r.dfir")
    assert "interrupted" in done.stderr and "Reduced 16 ops to 8 " in done.stdout
    assert (tmp_path / "r.dfir").exists()
