"""An exported pooler that was tampered with gives its own answer, or is refused by name."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import DEVICES, Case, assert_close, detfuse, exported, node

POOLERS = ["torchvision_pooler.traced", "detectron2_pooler.traced", "mmdet_pooler.dynamo"]


def load(name):
    path, inputs, _ = exported(name)
    return onnx.load(path), inputs


def own_answer(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, inputs)


def nodes_of(proto, op):
    return [it for it in proto.graph.node if it.op_type == op]


def scalars(proto):
    stored = [node.attribute[0].t for node in nodes_of(proto, "Constant")]
    return [x for x in [*stored, *proto.graph.initializer] if np.prod(x.dims) == 1]


@pytest.mark.parametrize("name", POOLERS)
def test_a_changed_constant(name, tmp_path):
    original, inputs = load(name)
    (standard,) = own_answer(original, inputs)
    changed = 0
    for i in range(len(scalars(original))):
        proto, _ = load(name)
        tensor = scalars(proto)[i]
        value = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(value * 2 + 1), tensor.name))
        case = Case(tmp_path, proto, inputs)
        merged = tmp_path / "merged.dfir"
        done = detfuse("opt", case.model, "--passes=pyramid", "-o", merged, status=(0, 1))
        if done.returncode == 0:
            case.model = merged
            done = case.call(device="ref", status=(0, 1))
        if done.returncode == 1:
            assert any(node.name in done.stderr for node in proto.graph.node), done.stderr
        elif "batch index out of range" not in done.stderr:  # ONNX Runtime would read past the map.
            (expected,) = own_answer(proto, inputs)
            assert_close(np.load(case.out / "out0.npy"), expected)
            changed += not np.array_equal(expected, standard)
    assert changed >= 3


@pytest.mark.parametrize("name", POOLERS)
def test_a_level_with_other_settings(name, tmp_path):
    proto, inputs = load(name)
    odd = nodes_of(proto, "RoiAlign")[1]
    next(it for it in odd.attribute if it.name == "sampling_ratio").i = 1
    case = Case(tmp_path, proto, inputs)
    assert_close(case.run()["out0"], own_answer(proto, inputs)[0])
    (refusal,) = [it for it in case.explain()["refusals"] if it["rule"] == "pyramid"]
    assert odd.name in refusal["reason"]


@pytest.mark.parametrize("name", POOLERS)
def test_a_levels_result_used_elsewhere(name, tmp_path):
    proto, inputs = load(name)
    level = nodes_of(proto, "RoiAlign")[2]
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(level.output[0]))
    results = Case(tmp_path, proto, inputs).run()
    pooled, of_level = own_answer(proto, inputs)
    assert_close(results.pop("out0"), pooled)
    assert_close(*results.values(), of_level)


@pytest.mark.parametrize("name", POOLERS)
def test_names_and_node_order_do_not_matter(name, tmp_path):
    proto, inputs = load(name)
    (expected,) = own_answer(proto, inputs)
    rng = np.random.default_rng(0)
    known = {"", *inputs, *(x.name for x in proto.graph.initializer)}
    waiting, order = list(proto.graph.node), []
    while waiting:
        ready = [i for i, node in enumerate(waiting) if known.issuperset(node.input)]
        order.append(waiting.pop(rng.choice(ready)))
        known.update(order[-1].output)
        order[-1].name = ""
    shuffled = [node.SerializeToString() for node in order]
    del proto.graph.node[:]
    proto.graph.node.extend(map(onnx.NodeProto.FromString, shuffled))
    case = Case(tmp_path, proto, inputs)
    assert_close(case.run()["out0"], expected)
    assert [kernel["kind"] for kernel in case.kernels()] == ["roi_align"]


@pytest.mark.parametrize("name", ["torchvision_pooler.traced", "mmdet_pooler.traced"])
def test_boxes_on_a_threshold(name, tmp_path):
    proto, inputs = load(name)
    key = list(inputs)[-1]
    sides = np.float32([111.9999, 111.99993, 111.99997, 112, 224, 448])
    boxes = np.zeros((len(sides), inputs[key].shape[1]), np.float32)
    boxes[:, -2:] = sides[:, None]
    inputs[key] = boxes
    assert_close(Case(tmp_path, proto, inputs).run()["out0"], own_answer(proto, inputs)[0])


def test_the_rule_can_be_turned_off(tmp_path):
    path, inputs, expected = exported("torchvision_pooler.traced")
    case = Case(tmp_path, path, inputs)
    assert_close(case.run("--disable=pyramid")["out0"], expected["out0"])
    first, *_, last = (it.name for it in nodes_of(onnx.load(path), "RoiAlign"))
    for flag in ("--disable=pyramid", f"--disable=pyramid@{first}", f"--exclude={last}"):
        assert sum("roi_align" in kernel["ops"] for kernel in case.kernels(flag)) == 4


def test_any_level_keeps_the_pooler_in_fp32(tmp_path):
    path, inputs, expected = exported("torchvision_pooler.traced")
    last = nodes_of(onnx.load(path), "RoiAlign")[-1].name
    got = Case(tmp_path, path, inputs).run("--precision=fp16", f"--keep-fp32={last}")
    assert_close(got["out0"], expected["out0"], 1e-5)


@pytest.mark.parametrize("name", POOLERS)
def test_an_invalid_box_counts_once(name, tmp_path):
    proto, inputs = load(name)
    inputs[list(inputs)[-1]][0, -1] = np.inf
    for device in DEVICES:
        assert "warning: 1 " in Case(tmp_path, proto, inputs).call(device=device).stderr


# Negative areas, two negative sides, no area, a side that overflows and a corner that is NaN.
ODD_BOXES = np.float32(
    [
        [100, 20, 40, 90],
        [10, 250, 240, 5],
        [20, 20, 19.999, 20.001],
        [150, 160, 10, 20],
        [30, 40, 30, 10],
        [30, 40, 30, 40],
        [-3e38, 5, 3e38, 5],
        [np.nan, 5, 50, 60],
        [10, 10, 50, 50],
    ]
)


def with_odd_boxes(name):
    proto, inputs = load(name)
    for level in nodes_of(proto, "RoiAlign"):  # ONNX Runtime cannot adapt to a negative side.
        next(it for it in level.attribute if it.name == "sampling_ratio").i = 2
    key = list(inputs)[-1]
    inputs[key] = np.pad(ODD_BOXES, [(0, 0), (inputs[key].shape[1] - 4, 0)])
    return proto, inputs


@pytest.mark.parametrize("name", [*POOLERS, "torchvision_pooler.dynamo", "mmdet_pooler.traced"])
def test_a_box_of_negative_area_gets_no_map(name, tmp_path):
    proto, inputs = with_odd_boxes(name)
    case, (expected,) = Case(tmp_path, proto, inputs), own_answer(proto, inputs)
    assert not expected[-len(ODD_BOXES) :][:3].any()
    flag_sets = [[], ["--no-fuse"]] if name == POOLERS[0] else [[]]
    for device, flags in itertools.product(DEVICES, flag_sets):
        assert_close(case.run(*flags, device=device)["out0"], expected)
    assert [kernel["kind"] for kernel in case.kernels()] == ["roi_align"]


def test_a_pooler_that_only_ever_chooses_one_map(tmp_path):
    proto, inputs = with_odd_boxes("torchvision_pooler.traced")
    (clip,) = nodes_of(proto, "Clip")
    clip.input[2] = clip.input[1]
    case = Case(tmp_path, proto, inputs)
    assert_close(case.run()["out0"], own_answer(proto, inputs)[0])
    assert [kernel["kind"] for kernel in case.kernels()] == ["roi_align"]


@pytest.mark.parametrize("fill", [0, 7])
@pytest.mark.parametrize("least_area", [None, 0, -1000])
def test_a_box_of_negative_area_follows_the_graph(least_area, fill, tmp_path):
    """It may be clamped or shifted before its root is taken, and may overwrite other than zeros."""
    proto, inputs = with_odd_boxes("torchvision_pooler.traced")
    graph = proto.graph
    if least_area is not None:
        (root,) = nodes_of(proto, "Sqrt")
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(least_area, "f4"), "least"))
        raised = node("Sub" if least_area else "Max", f"{root.input[0]},least", "raised")
        root.input[0] = "raised"
        graph.node.insert(list(graph.node).index(root), raised)
    base = nodes_of(proto, "ScatterElements")[0].input[0]
    (filler,) = [it for it in graph.node if base in it.output]
    filler.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([fill])))
    case, (expected,) = Case(tmp_path, proto, inputs), own_answer(proto, inputs)
    assert (expected[0] == fill).all() == (least_area != 0)
    assert_close(case.run()["out0"], expected)
    assert sum("roi_align" in kernel["ops"] for kernel in case.kernels()) == 1
