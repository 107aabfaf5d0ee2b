"""What would be no faster stays with ONNX Runtime, and the log says so. Nothing here is timed."""

import pytest
from cli_harness import model, node, noise
from provider_harness import Pair, conv, image, needs_provider, on_images, settings

pytestmark = needs_provider
AS_FAST = "ONNX Runtime is expected to be as fast"


def logged(proto):
    return Pair(proto, session_options=settings(1))


def test_light_nodes_alone_stay():
    assert Pair(on_images([node("Relu", "x")])).check(image()).ran() == {"Relu": 1}


@pytest.mark.parametrize(
    "operator,x,weight",
    [
        (conv("x", "y"), (1, 16, 8, 8), (16, 16, 3, 3)),
        (node("Conv", "x,w"), (1, 256, 14, 14), (64, 256, 1, 1)),
        (node("Conv", "x,w", strides=[2, 2]), (1, 32, 40, 40), (32, 32, 3, 3)),
        (node("MatMul", "x,w"), (64, 64), (64, 64)),
    ],
    ids=["small", "1x1", "strided", "product"],
)
def test_a_part_with_no_gain_stays_unless_the_provider_is_greedy(operator, x, weight, capfd):
    inputs = {"x": noise(*x)}
    proto = model([operator], inputs, {"w": noise(*weight)})
    assert "detfuse" not in logged(proto).check(inputs).ran()
    assert AS_FAST in capfd.readouterr().err
    assert Pair(proto, greedy=True).check(inputs).ran() == {"detfuse": 1}


@pytest.mark.parametrize(
    "op,attributes,weight,reason",
    [
        ("Conv", {"dilations": [48, 48], "pads": [48] * 4}, (64, 16, 3, 3), AS_FAST),
        ("Conv", {"group": 16, "pads": [0, 16] * 2}, (16, 1, 1, 33), "scalar conv_general"),
    ],
    ids=["dilated", "wide"],
)
def test_a_part_ends_at_a_slow_kernel(op, attributes, weight, reason, capfd):
    nodes = [conv("x", "a"), node(op, "a,v", name="slow", **attributes)]
    assert logged(on_images(nodes, {"v": noise(*weight)})).check(image()).ran()["detfuse"] == 1
    lines = capfd.readouterr().err.splitlines()
    assert any(f'left {op} node "slow"' in it and reason in it for it in lines)


@pytest.mark.parametrize("groups", [1, 16], ids=["to one channel", "depthwise"])
def test_a_transposed_conv_with_one_filter_in_a_group_is_taken(groups):
    nodes = [conv("x", "a"), node("ConvTranspose", "a,v", strides=[2, 2], group=groups)]
    pair = logged(on_images(nodes, {"v": noise(16, 1, 4, 4)}))
    assert pair.check(image()).ran() == {"detfuse": 1}


def test_a_filter_of_unknown_shape_stays(capfd):
    inputs = image() | {"w": noise(4, 16, 3, 3)}
    proto = model([node("Conv", "x,w")], inputs, shapes={"w": ["k", 16, "r", "s"]})
    assert "detfuse" not in logged(proto).check(inputs).ran()
    assert "scalar conv_general" in capfd.readouterr().err


def test_convs_gain_where_a_run_may_replace_their_weights(capfd):
    """ONNX Runtime then has no blocked layout for them."""
    inputs, weights = {"x": noise(1, 64, 48, 48)}, {"w": noise(64, 1, 3, 3)}
    operator = node("Conv", "x,w", group=64, strides=[2, 2])
    assert "detfuse" not in logged(model([operator], inputs, weights)).check(inputs).ran()
    assert AS_FAST in capfd.readouterr().err
    listed = model([operator], inputs | weights, weights)
    assert logged(listed).check(inputs).ran() == {"detfuse": 1}


def test_a_run_on_a_map_too_small_for_a_gain_is_left(capfd):
    inputs = {"x": noise(1, 256, 24, 24)}
    weights = {"w": noise(256, 256, 3, 3) / 48}
    pair = logged(model([conv("x", "y")], inputs, weights, shapes={"x": [1, 256, "h", "w"]}))
    pair.check(inputs)
    assert "left a run" not in capfd.readouterr().err
    assert pair.check({"x": noise(1, 256, 2, 2)}).ran() == {"detfuse": 1}
    assert "for a gain, the inputs' count of elements is 1024" in capfd.readouterr().err
