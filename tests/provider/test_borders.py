"""A part is cut out of one import of the whole model, wherever its borders fall."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import exported, node
from provider_harness import Pair, conv, image, needs_provider, on_images, settings

pytestmark = needs_provider


def as_written():
    options = settings()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def test_a_view_of_a_view_that_the_host_keeps():
    swap = {"perm": [0, 1, 3, 2]}
    nodes = [
        node("Transpose", "x", "t", **swap),
        node("Atan", "t", "z"),
        node("Transpose", "t", "back", **swap),
        conv("back", "y"),
    ]
    pair = Pair(on_images(nodes, outputs=["y", "z"]), session_options=as_written())
    assert pair.check(image()).ran() == {"detfuse": 1, "Atan": 1, "Transpose": 1}


def test_sizes_that_a_later_part_cannot_work_out_are_passed_as_data():
    nodes = [
        conv("x", "a"),
        node("Shape", "a", "shape"),
        node("Gather", "shape,last", "width"),
        node("Cast", "width", "gain", to=onnx.TensorProto.FLOAT),
        node("GlobalAveragePool", "a", "mean"),
        node("Atan", "mean", "s"),
        conv("s", "b"),
        node("Mul", "b,gain"),
    ]
    proto = on_images(nodes, {"last": np.int64(3)})
    pair = Pair(proto, session_options=as_written(), greedy=True)
    assert pair.check(image()).check(image(4, 5)).ran() == {"detfuse": 2, "Atan": 1}


def test_a_pooler_stays_whole_after_a_border_that_its_boxes_cross():
    path, inputs, _ = exported("torchvision_pooler.traced")
    pair = Pair(path, session_options=as_written(), exclude="*/Sqrt", greedy=True)
    assert pair.check(inputs).ran() == {"detfuse": 2, "Sqrt": 1}


@pytest.mark.parametrize("name", ["torchvision_pooler.traced", "box_decode.traced", "fpn.traced"])
def test_any_node_may_be_excluded(name):
    path, inputs, _ = exported(name)
    names = [it.name for it in onnx.load(path).graph.node if it.op_type != "Constant"]
    for excluded in random.Random(1).sample(names, 3):
        pair = Pair(path, session_options=as_written(), exclude=excluded, greedy=True)
        assert pair.check(inputs).ran()["detfuse"] >= 1, excluded
