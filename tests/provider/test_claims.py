"""What the provider takes, and what it leaves to ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from cli_harness import EXPORTS, assert_close, exported, model, node, noise
from onnx import TensorProto, helper
from provider_harness import Pair, conv, image, needs_provider, on_images, settings, two_stages

pytestmark = needs_provider
LEVELS = onnxruntime.GraphOptimizationLevel
POOLERS = sorted(it.stem for it in EXPORTS.glob("*pooler*.onnx"))


def ints(*values):
    return np.array(values, np.int64)


def test_parts_end_at_what_it_cannot_run_and_serve_every_size():
    pair = Pair(two_stages())
    for size in [(9, 11), (1, 1), (40, 3)]:
        pair.check(image(*size))
    assert pair.ran() == {"detfuse": 2, "Erf": 1}


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL])
@pytest.mark.parametrize("name", POOLERS)
def test_a_pooler_is_one_kernel_after_its_optimisations(name, level, capfd):
    path, inputs, results = exported(name)
    options = settings()
    options.graph_optimization_level, options.log_severity_level = level, 1
    pair = Pair(path, session_options=options)
    for got, expected in zip(pair.ours.run(None, inputs), results.values(), strict=True):
        assert_close(got, expected)
    assert pair.ran() == {"detfuse": 1}
    assert capfd.readouterr().err.count("_roi_align: ") == 1


@pytest.mark.parametrize("name", ["mask_head.dynamo", "box_decode.traced", "fpn.traced"])
def test_with_no_fallback_it_takes_everything(name):
    path, inputs, _ = exported(name)
    pair = Pair(path, session_options=settings(disable_cpu_ep_fallback="1"))
    assert pair.check(inputs).ran() == {"detfuse": 1}


def test_it_leaves_what_would_not_repay_the_hand_over():
    assert Pair(on_images([node("Relu", "x")])).check(image()).ran() == {"Relu": 1}
    tiny = {"x": noise(1, 4)}
    product = model([node("MatMul", "x,w")], tiny, {"w": noise(4, 4)})
    assert "detfuse" not in Pair(product).check(tiny).ran()


def test_it_leaves_a_product_of_two_results():
    nodes = [conv("x", "a"), node("Transpose", "a", "t", perm=[0, 1, 3, 2]), node("MatMul", "a,t")]
    assert Pair(on_images(nodes)).check(image()).ran() == {"detfuse": 1, "MatMul": 1}


def test_sizes_that_both_sides_need():
    nodes = [
        node("Shape", "x", "shape"),
        node("Erf", "x", "e"),
        conv("e", "a"),
        node("Flatten", "a", "flat"),
        node("Reshape", "flat,shape"),
    ]
    pair = Pair(on_images(nodes, outputs=["y", "shape"]))
    assert pair.check(image()).check(image(4, 5)).ran()["detfuse"] == 1


def test_sizes_of_a_tensor_that_the_part_does_not_get():
    nodes = [
        node("Shape", "like", "shape"),
        node("Cast", "shape", "z", to=TensorProto.DOUBLE),
        conv("x", "a"),
        node("Reshape", "a,shape"),
    ]
    proto = on_images(nodes, outputs=["y", "z"], more={"like": noise(8, 99)})
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "area"
    ran = Pair(proto).check(image() | {"like": noise(8, 99)}).ran()
    assert (ran["detfuse"], ran["Reshape"]) == (1, 1)


def test_rows_that_are_picked_and_never_put_back():
    nodes = [
        node("Greater", "scores,zero", "kept"),
        node("NonZero", "kept", "where"),
        node("Squeeze", "where,first", "rows"),
        node("Gather", "x,rows", "picked"),
        conv("picked", "y"),
    ]
    inputs = {"x": noise(5, 8, 6, 6), "scores": noise(5)}
    weights = {"zero": np.float32(0), "first": ints(0), "w": noise(8, 8, 3, 3)}
    ran = Pair(model(nodes, inputs, weights)).check(inputs).ran()
    assert (ran["detfuse"], ran["NonZero"], ran["Conv"]) == (1, 1, 0)


def test_a_pooler_that_an_exclusion_splits_still_runs():
    path, inputs, _ = exported("torchvision_pooler.traced")
    ran = Pair(path, exclude="*/RoiAlign_1").check(inputs).ran()
    assert ran["RoiAlign"] == 1 and ran["detfuse"] >= 1


def test_extents_that_share_a_name_may_differ():
    nodes = [conv("x", "y"), conv("other", "z")]
    proto = on_images(nodes, outputs=["y", "z"], more={"other": noise(1, 8, 9, 11)})
    proto.graph.input[1].type.CopyFrom(proto.graph.input[0].type)
    pair = Pair(proto)
    got = pair.ours.run(None, image() | {"other": noise(1, 8, 2, 3)})
    assert [it.shape[2:] for it in got] == [(9, 11), (2, 3)]


def test_a_weight_that_a_run_replaces():
    proto = on_images([conv("x", "y")], more={"w": noise(8, 8, 3, 3)})
    pair = Pair(proto).check(image()).check(image() | {"w": noise(8, 8, 3, 3, seed=1)})
    assert pair.ran() == {"detfuse": 1}


@pytest.mark.parametrize("op", ["Erf", "Relu", "Shape"])
def test_a_node_that_nothing_reads(op):
    nodes = [conv("x", "a"), node(op, "a", "unread"), conv("x", "idle"), node("Tanh", "a")]
    options = settings()
    options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    assert Pair(on_images(nodes), session_options=options).check(image()).ran()["detfuse"] == 1


def test_extents_inside_the_file_are_only_hints():
    proto = on_images([node("Tan", "x", "a"), conv("a", "y")])
    proto.graph.value_info.append(
        helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 8, 9, 11])
    )
    assert Pair(proto).check(image(4, 5)).ran()["detfuse"] == 1


@pytest.mark.parametrize(
    "op,attributes",
    [
        ("MaxPool", {"kernel_shape": [3, 3], "dilations": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("Conv", {"kernel_shape": [1, 1], "strides": [4, 4], "auto_pad": "SAME_UPPER"}),
        (
            "AveragePool",
            {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        ),
    ],
)
def test_a_window_that_onnx_runtime_treats_its_own_way_stays(op, attributes):
    odd = node(op, "a,v" if op == "Conv" else "a", "b", **attributes)
    proto = on_images([conv("x", "a"), odd, conv("b", "y")], {"v": noise(8, 8, 1, 1)})
    assert Pair(proto).check(image(8, 8)).ran()["detfuse"] == 2


def test_subgraphs_stay_and_do_not_hide_the_main_graph():
    def branch(result):
        return model([conv("a", result)], {}, outputs=[result]).graph

    state = {"i": np.int64(0), "go": np.bool_(True), "h": noise(1, 8, 9, 11)}
    steps = [node("Identity", "go", "on"), conv("h", "next", weight="v")]
    body = model(steps, state, {"v": noise(8, 8, 3, 3) / 8}, outputs=["on", "next"]).graph
    nodes = [
        conv("x", "a"),
        node("If", "flag", "b", then_branch=branch("t"), else_branch=branch("e")),
        helper.make_node("Loop", ["twice", "flag", "b"], ["c"], body=body),
        node("Add", "a,c"),
    ]
    flag = {"flag": np.array(True)}
    pair = Pair(on_images(nodes, {"twice": np.int64(2)}, more=flag))
    ran = pair.check(image() | flag).ran()
    assert ran["detfuse"] >= 1 and ran["If"] == ran["Loop"] == 1


def test_a_map_that_the_host_also_reads_keeps_its_layout():
    proto = two_stages()
    proto.graph.output.append(helper.make_empty_tensor_value_info("r"))
    assert Pair(proto).check(image()).ran()["detfuse"] == 2
