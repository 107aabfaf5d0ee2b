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
    assert pair.ran() == {"detfuse": 2, "Atan": 1}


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


def run_product_of_two_results(device):
    nodes = [conv("x", "a"), node("Transpose", "a", "t", perm=[0, 1, 3, 2]), node("MatMul", "a,t")]
    inputs = {"x": noise(1, 64, 16, 16)}
    proto = model(nodes, inputs, {"w": noise(64, 64, 3, 3)})
    return Pair(proto, device, precision="fp32").check(inputs).ran()


def test_a_product_of_two_results_is_left_on_a_gpu_or_where_it_is_alone(apart):
    assert apart(run_product_of_two_results, "cuda")["MatMul"] == 1
    assert run_product_of_two_results("cpu") == {"detfuse": 1}
    inputs = {"a": noise(8, 100, 32), "b": noise(8, 32, 100)}
    assert Pair(model([node("MatMul", "a,b")], inputs)).check(inputs).ran() == {"MatMul": 1}


def test_sizes_that_both_sides_need():
    nodes = [
        node("Shape", "x", "shape"),
        node("Atan", "x", "e"),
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
    proto = on_images(nodes, outputs=["y", "z"], more={"like": noise(16, 99)})
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "area"
    ran = Pair(proto).check(image() | {"like": noise(16, 99)}).ran()
    assert (ran["detfuse"], ran["Reshape"]) == (1, 1)


def test_rows_that_are_picked_and_never_put_back():
    nodes = [
        node("Greater", "scores,zero", "kept"),
        node("NonZero", "kept", "where"),
        node("Squeeze", "where,first", "rows"),
        node("Gather", "x,rows", "picked"),
        conv("picked", "y"),
    ]
    inputs = {"x": noise(5, 16, 32, 32), "scores": noise(5)}
    weights = {"zero": np.float32(0), "first": ints(0), "w": noise(16, 16, 3, 3)}
    ran = Pair(model(nodes, inputs, weights)).check(inputs).ran()
    assert (ran["detfuse"], ran["NonZero"], ran["Conv"]) == (1, 1, 0)


def test_a_pooler_that_an_exclusion_splits_still_runs():
    path, inputs, _ = exported("torchvision_pooler.traced")
    ran = Pair(path, exclude="*/RoiAlign_1").check(inputs).ran()
    assert ran["RoiAlign"] == 1 and ran["detfuse"] >= 1


def test_extents_that_share_a_name_may_differ():
    nodes = [conv("x", "y"), conv("other", "z")]
    proto = on_images(nodes, outputs=["y", "z"], more={"other": noise(1, 16, 9, 11)})
    proto.graph.input[1].type.CopyFrom(proto.graph.input[0].type)
    pair = Pair(proto)
    got = pair.ours.run(None, image() | {"other": noise(1, 16, 2, 3)})
    assert [it.shape[2:] for it in got] == [(9, 11), (2, 3)]


@pytest.mark.parametrize("op", ["Atan", "Relu", "Shape"])
def test_a_node_that_nothing_reads(op):
    nodes = [conv("x", "a"), node(op, "a", "unread"), conv("x", "idle"), node("Tanh", "a")]
    options = settings()
    options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    assert Pair(on_images(nodes), session_options=options).check(image()).ran()["detfuse"] == 1


def test_extents_inside_the_file_are_only_hints():
    proto = on_images([node("Tan", "x", "a"), conv("a", "y")])
    proto.graph.value_info.append(
        helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 16, 9, 11])
    )
    assert Pair(proto).check(image(4, 5)).ran()["detfuse"] == 1


@pytest.mark.parametrize(
    "op,attributes",
    [
        ("MaxPool", {"kernel_shape": [3, 3], "dilations": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("MaxPool", {"kernel_shape": [1, 1], "strides": [3, 3], "auto_pad": "SAME_UPPER"}),
        ("Conv", {"kernel_shape": [1, 1], "strides": [4, 4], "auto_pad": "SAME_UPPER"}),
        ("ConvTranspose", {"kernel_shape": [1, 1], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        (
            "AveragePool",
            {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        ),
    ],
)
def test_a_window_that_onnx_runtime_treats_its_own_way_stays(op, attributes):
    odd = node(op, "a,v" if "Conv" in op else "a", "b", **attributes)
    proto = on_images([conv("x", "a"), odd, conv("b", "y")], {"v": noise(16, 16, 1, 1)})
    assert Pair(proto).check(image(8, 8)).ran()["detfuse"] == 2


def test_subgraphs_stay_and_do_not_hide_the_main_graph():
    def branch(result):
        return model([conv("a", result)], {}, outputs=[result]).graph

    state = {"i": np.int64(0), "go": np.bool_(True), "h": noise(1, 16, 9, 11)}
    steps = [node("Identity", "go", "on"), conv("h", "next", weight="v")]
    body = model(steps, state, {"v": noise(16, 16, 3, 3) / 12}, outputs=["on", "next"]).graph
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


def test_a_scan_does_not_hide_the_main_graph(capfd):
    steps = [conv("row", "next", weight="v")]
    body = model(steps, {"row": image()["x"]}, {"v": noise(16, 16, 3, 3)}, outputs=["next"]).graph
    nodes = [
        conv("x", "a"),
        node("Unsqueeze", "a,first", "rows"),
        node("Scan", "rows", body=body, num_scan_inputs=1),
    ]
    pair = Pair(on_images(nodes, {"first": ints(0)}), session_options=settings(1))
    assert pair.check(image()).ran()["detfuse"] == 1
    assert 'took part 0, of 2 nodes from "a"' in capfd.readouterr().err


def test_a_branch_that_fixed_sizes_choose_reads_from_outside(capfd):
    def branch(op):
        return model([node(op, "a,other", op)], {}, outputs=[op]).graph

    nodes = [
        conv("x", "a"),
        node("Shape", "a", "batch", end=1),
        node("Equal", "batch,one", "single"),
        node("If", "single", then_branch=branch("Add"), else_branch=branch("Sub")),
    ]
    other = {"other": noise(16, 1, 1)}
    options = settings(1)
    options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    pair = Pair(on_images(nodes, {"one": ints(1)}, more=other), session_options=options)
    ran = pair.check(image() | other).ran()
    assert (ran["detfuse"], ran["If"], ran["Conv"]) == (1, 1, 0)
    assert 'only a branch reads "other"' in capfd.readouterr().err


def test_a_scalar_input():
    gain = {"gain": np.array(2, np.float32)}
    pair = Pair(on_images([conv("x", "a"), node("Mul", "a,gain")], more=gain))
    assert pair.check(image() | gain).ran() == {"detfuse": 1}


def test_sizes_after_a_node_that_stays_are_onnx_runtimes():
    nodes = [
        node("Slice", "x,start,end,axis,step", "back"),
        node("Shape", "back", "shape"),
        node("ReduceProd", "shape", "count"),
        node("Cast", "count", "gain", to=TensorProto.FLOAT),
        conv("x", "a"),
        node("Mul", "a,gain"),
    ]
    bounds = {"start": ints(3), "end": ints(2**63 - 1), "axis": ints(1), "step": ints(-1)}
    pair = Pair(on_images(nodes, bounds))
    assert pair.check(image()).ran()["detfuse"] == 1


@pytest.mark.parametrize(
    "scale,coordinates,rounding,taken",
    [
        (2, "asymmetric", "floor", True),
        (1.7, "asymmetric", "floor", True),
        (2, "half_pixel", "round_prefer_floor", True),
        (1.7, "half_pixel", "round_prefer_floor", False),
    ],
)
def test_a_nearest_resize_stays_only_if_rounding_errors_decide_it(
    scale, coordinates, rounding, taken
):
    modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    nodes = [conv("x", "a"), node("Resize", "a,,scales", **modes)]
    ran = Pair(on_images(nodes, {"scales": np.float32([1, 1, scale, scale])})).check(image()).ran()
    assert ran["detfuse"] == 1 and (len(ran) == 1) == taken


def test_fp16_does_not_cross_a_border_where_onnx_runtime_keeps_fp32(capfd):
    def in_halves(*last):
        nodes = [conv("x", "a"), node("Mul", "a,a", "squares"), *last]
        weights = {"w": np.float16(noise(16, 16, 3, 3) * 50), "p": np.float16(0.25)}
        return model(nodes, inputs, weights, shapes={"x": [1, 16, "h", "w"]})

    inputs = {"x": np.float16(image()["x"])}
    assert Pair(in_halves(node("Sqrt", "squares"))).check(inputs, 2e-3).ran() == {"detfuse": 1}
    pair = Pair(
        in_halves(node("Pow", "squares,p")), exclude="y", session_options=settings(1), greedy=True
    )
    assert "detfuse" not in pair.check(inputs, 2e-3).ran()
    assert '"squares" would pass in fp16' in capfd.readouterr().err


def test_a_map_that_the_host_also_reads_keeps_its_layout():
    proto = two_stages()
    proto.graph.output.append(helper.make_empty_tensor_value_info("r"))
    assert Pair(proto).check(image()).ran()["detfuse"] == 2
