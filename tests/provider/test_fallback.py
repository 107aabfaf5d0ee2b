"""A part that was taken gives ONNX Runtime's result even in a run that its plan must not answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from cli_harness import assert_close, model, node, noise
from onnx import TensorProto, helper
from provider_harness import (
    Pair,
    conv,
    image,
    needs_provider,
    on_images,
    plain,
    settings,
    source_of,
    two_stages,
)

import detfuse.ort

pytestmark = needs_provider
LEFT = "left a run of part"
POOL = node("MaxPool", "a", kernel_shape=[3, 3], strides=[2, 2])


def logged(proto, **options):
    return Pair(proto, session_options=settings(1), **options)


@pytest.mark.parametrize(
    "nodes,odd",
    [
        ([node("ReduceMean", "a", axes=[0])], {"x": noise(0, 16, 8, 8)}),
        ([POOL], image(2, 2)),
        ([node("Resize", "a,,scales", mode="linear")], image(8, 8)),
        ([node("Shape", "z", "s"), node("Reshape", "a,s")], {"z": noise(0, 16, 12, 12)}),
        ([node("Concat", "a,z", axis=1)], {"z": noise(1, 0, 3, 3)}),
    ],
    ids=["mean of none", "large window", "resize to the same size", "reshape to 0", "concat"],
)
def test_odd_sizes(nodes, odd, capfd):
    usual = image(12, 12) | {"z": noise(1, 16, 12, 12)}
    weights = {"w": noise(16, 16, 3, 3), "scales": np.float32([1, 1, 1.1, 1.1])}
    shapes = {"x": ["n", 16, "h", "w"], "z": list("abcd")}
    outputs = ["y", "twice"]
    nodes = [conv("x", "a"), *nodes, node("Concat", "z,z", "twice", axis=0)]
    pair = logged(model(nodes, usual, weights, outputs=outputs, shapes=shapes), greedy=True)
    pair.check(usual)
    assert LEFT not in capfd.readouterr().err
    assert pair.check(usual | odd).check(usual).ran() == {"detfuse": 1}
    assert LEFT in capfd.readouterr().err


def test_sizes_that_follow_from_a_window_that_does_not_fit():
    nodes = [
        node("MaxPool", "x", "pooled", name="pool", kernel_shape=[3, 3], strides=[2, 2]),
        node("Shape", "pooled", "shape"),
        node("Cast", "shape", "sizes", to=TensorProto.FLOAT),
        node("ReduceMin", "sizes", "gain", name="least"),
        conv("x", "a"),
        node("Mul", "a,gain"),
    ]
    pair = Pair(on_images(nodes), exclude="pool,least").check(image()).check(image(2, 2))
    assert pair.ran()["detfuse"] == 1


def test_an_empty_batch_needs_no_fallback(capfd):
    proto = on_images([conv("x", "a"), POOL])
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert logged(proto).check({"x": noise(0, 16, 8, 8)}).ran() == {"detfuse": 1}
    assert LEFT not in capfd.readouterr().err


def test_a_session_that_forbids_other_providers_still_has_a_fallback():
    options = settings(disable_cpu_ep_fallback="1")
    pair = Pair(on_images([conv("x", "a"), POOL]), session_options=options)
    assert pair.check(image(2, 2)).ran() == {"detfuse": 1}


def test_what_onnx_runtime_refuses_fails_with_its_message():
    pair = Pair(on_images([conv("x", "a"), node("Conv", "a,w")]), greedy=True)
    with pytest.raises(Exception, match="detfuse: .*Invalid input shape"):
        pair.ours.run(None, image(2, 2))
    pair.check(image())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -3.4e38])
def test_a_max_pool_of_what_is_not_finite(value):
    pair, inputs = Pair(on_images([conv("x", "a"), POOL])), image()
    inputs["x"][0, :, 4, 5] = value
    got, expected = (it.run(None, inputs)[0] for it in (pair.ours, pair.alone))
    np.testing.assert_allclose(got, expected, 1e-4, 1e-4)
    assert pair.ran() == {"detfuse": 1}


def test_boxes_that_are_not_finite_or_name_no_image():
    inputs = image() | {"boxes": np.float32([[1, 1, 6, 6]] * 2), "batch": np.int64([0, 0])}
    proto = model([node("RoiAlign", "x,boxes,batch", sampling_ratio=2)], inputs)
    pair = Pair(proto, greedy=True).check(inputs)
    for x in inputs["x"], inputs["x"] * np.nan:
        with pytest.raises(Exception, match="a box names no image"):
            pair.ours.run(None, inputs | {"x": x, "batch": np.int64([0, 10**9])})
    inputs["boxes"][1, 0] = np.nan
    try:
        expected = pair.alone.run(None, inputs)[0]
    except Exception:  # Newer releases refuse it.
        with pytest.raises(Exception, match="must be finite"):
            pair.ours.run(None, inputs)
    else:
        np.testing.assert_array_equal(pair.ours.run(None, inputs)[0], expected)


def test_a_max_roi_pool_of_nan_or_of_a_box_that_names_no_image():
    inputs = image() | {"rois": np.float32([[0, 1, 1, 6, 6], [0, -3, 2.5, 20, 7]])}
    proto = model([node("MaxRoiPool", "x,rois", pooled_shape=[2, 3])], inputs)
    pair = Pair(proto, greedy=True).check(inputs)
    with pytest.raises(Exception, match="a box names no image"):
        pair.ours.run(None, inputs | {"rois": inputs["rois"] + 1})
    inputs["x"][0, :, 6] = np.nan
    np.testing.assert_array_equal(*(it.run(None, inputs)[0] for it in (pair.ours, pair.alone)))
    assert pair.ran() == {"detfuse": 1}


def test_weights_that_are_listed_as_inputs_are_constants_until_a_run_replaces_them(capfd):
    weight = noise(16, 16, 3, 3) / 12
    pair = logged(on_images([conv("x", "y")], more={"w": weight}))
    pair.check(image()).check(image() | {"w": weight})
    said = capfd.readouterr().err
    assert "conv_winograd" in said and LEFT not in said
    weight[-1, -1, -1, -1] = 9  # The same memory, which has just passed.
    assert pair.check(image() | {"w": weight}).check(image()).ran() == {"detfuse": 1}
    assert 'the run replaces "w"' in capfd.readouterr().err


def test_a_replaced_weight_is_never_ignored_where_onnx_runtime_lacks_the_kernel():
    weight, offsets = noise(16, 16, 3, 3), np.zeros((1, 18, 10, 10), np.float32)
    more = {"w": weight, "o": offsets}
    deformed = on_images([node("DeformConv", "x,w,o")], more=more)
    deformed.opset_import[0].version = 19
    session, inputs = detfuse.ort.session(source_of(deformed)), image(12, 12) | more
    try:
        got = session.run(None, inputs)[0]
    except Exception as error:
        assert 'replaces "w", and ONNX Runtime cannot run this part' in str(error)
    else:  # Later releases have one.
        undeformed = on_images([node("Conv", "x,w")], more=more)
        assert_close(got, plain(undeformed).run(None, inputs)[0], 1e-4)


def test_other_initializers_that_are_listed_as_inputs_stay_inputs(capfd):
    listed = {"gain": noise(16, 1, 1), "shape": np.int64([16, -1])}
    nodes = [conv("x", "a"), node("Mul", "a,gain", "b"), node("Reshape", "b,shape")]
    pair = logged(on_images(nodes, listed, more=listed)).check(image())
    ran = pair.check(image() | {"gain": -listed["gain"], "shape": np.int64([-1, 4])}).ran()
    assert ran == {"detfuse": 1, "Reshape": 1} and LEFT not in capfd.readouterr().err


@pytest.mark.parametrize("replaced", ["w", "v"])
def test_a_map_passes_between_a_plan_and_a_fallback_on_many_threads(replaced):
    proto, weight = two_stages(), noise(16, 16, 3, 3, seed=1)
    proto.graph.node[-1].input[1] = "v"
    proto.graph.initializer.append(proto.graph.initializer[0])
    proto.graph.initializer[-1].name = "v"
    for name in "wv":
        port = helper.make_tensor_value_info(name, TensorProto.FLOAT, weight.shape)
        proto.graph.input.append(port)
    pair = Pair(proto)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pair.check, [image() | {replaced: weight}, image()] * 8))
    assert pair.ran() == {"detfuse": 2, "Atan": 1}


def test_weights_that_the_sessions_options_give(capfd):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(noise(16, 16, 3, 3, seed=1))
    proto = on_images([conv("x", "a"), POOL])
    stored = proto.graph.initializer[0]
    stored.ClearField("raw_data")
    stored.data_location = TensorProto.EXTERNAL
    stored.external_data.add(key="location", value="absent")

    def giving():
        options = settings(1)
        options.add_external_initializers(["w"], [value])
        return options

    ours, alone = detfuse.ort.session(source_of(proto), "cpu", giving()), plain(proto, giving())
    assert "took part" in capfd.readouterr().err
    for inputs in image(), image(2, 2):
        assert_close(ours.run(None, inputs)[0], alone.run(None, inputs)[0])


def test_a_constant_that_the_sessions_options_replace(capfd):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(noise(16, 1, 1, seed=1))
    proto = on_images([node("Sub", "x,mean", "a"), conv("a", "y")], {"mean": noise(16, 1, 1)})

    def giving():
        options = settings(1)
        options.add_initializer("mean", value)
        return options

    ours, alone = detfuse.ort.session(source_of(proto), "cpu", giving()), plain(proto, giving())
    assert_close(ours.run(None, image())[0], alone.run(None, image())[0])
    assert 'options replace "mean"' in capfd.readouterr().err


def test_a_filter_that_the_sessions_options_replace():
    """ONNX Runtime alone may have packed the file's filter, so it is given a file with the new."""
    new = noise(16, 16, 3, 3, seed=1)
    value, options = onnxruntime.OrtValue.ortvalue_from_numpy(new), settings(1)
    options.add_initializer("w", value)
    ours = detfuse.ort.session(source_of(on_images([conv("x", "y")])), "cpu", options)
    alone = plain(on_images([conv("x", "y")], {"w": new}), settings(1))
    assert_close(ours.run(None, image())[0], alone.run(None, image())[0])


def test_a_max_pool_of_masked_values():
    fill = {"zero": np.float32(0), "hole": np.float32(-np.inf)}
    nodes = [conv("x", "c"), node("Less", "c,zero", "m"), node("Where", "m,hole,c", "a"), POOL]
    pair, inputs = Pair(on_images(nodes, fill)), {"x": np.ones((1, 16, 9, 11), np.float32)}
    got, expected = (it.run(None, inputs)[0] for it in (pair.ours, pair.alone))
    np.testing.assert_allclose(got, expected, atol=1e-4)
    assert expected.min() < -1e38 and pair.ran()["detfuse"] == 1


def test_an_output_that_is_bound_to_an_inputs_memory():
    pair, state = Pair(on_images([conv("x", "a"), node("Tanh", "a")])), image(64, 64)["x"]
    expected = pair.alone.run(None, {"x": state})[0]
    binding, value = pair.ours.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(state)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    pair.ours.run_with_iobinding(binding)
    assert_close(state, expected)
    assert pair.ran() == {"detfuse": 1}


def test_a_ranking_that_may_meet_a_nan_of_the_parts_own_making_stays():
    nodes = [
        conv("x", "a"),
        node("Relu", "a", "r"),
        node("Div", "r,r", "odd"),
        helper.make_node("TopK", ["odd", "k"], ["best", "y"]),
    ]
    pair = Pair(on_images(nodes, {"k": np.int64([3])}), greedy=True).check(image())
    assert pair.ran()["TopK"] == 1


def test_a_nan_leaves_the_run_if_a_branch_ranks():
    ranks = [helper.make_node("TopK", ["a", "k"], ["best", "t"])]
    result = helper.make_tensor_value_info("t", TensorProto.INT64, None)
    branch = helper.make_graph(ranks, "branch", [], [result])
    nodes = [conv("x", "a"), node("If", "flag", then_branch=branch, else_branch=branch)]
    more = {"flag": np.array(True)}
    inputs = image() | more
    inputs["x"][0, :, 4, 5] = np.nan
    Pair(on_images(nodes, {"k": np.int64([3])}, more=more), greedy=True).check(inputs)
