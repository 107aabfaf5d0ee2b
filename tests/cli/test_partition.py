"""How `explain` comes by the parts of a model."""

import json

import numpy as np
from cli_harness import Case, detfuse, model, node, noise


def test_each_node_is_imported_once(tmp_path):
    """A part finds a count, one must pin its channels, and one cannot work out a size."""
    nodes = [
        node("Conv", "x,w", "a"),
        node("NonZero", "kept", "where"),
        node("Squeeze", "where,first", "rows"),
        node("Gather", "a,rows", "picked"),
        node("Tile", "picked,times", "tiled"),
        node("Conv", "tiled,w", "b"),
        node("Shape", "like", "shape"),
        node("Reshape", "b,shape"),
    ]
    inputs = {
        "x": noise(2, 16, 8, 8),
        "kept": np.array([True, False]),
        "times": np.ones(4, np.int64),
        "like": noise(3),
    }
    weights = {"w": noise(16, 16, 1, 1), "first": np.int64([0])}
    proto = model(nodes, inputs, weights, outputs=["y", "shape"], shapes={"like": ["n"]})
    proto.graph.node.append(node("Atan", "shape", "z"))
    proto.graph.output.add().name = "z"
    case = Case(tmp_path, proto, inputs)
    told = json.loads(detfuse("explain", case.model, "--json", status=1).stdout)
    cuts = [(it["from"], it["to"]) for it in told["parts"]]
    assert cuts == [(["x", "kept"], ["picked"]), (["tiled"], ["b"])]
    assert "the size n does not follow" in told["left"][-2]
    assert told["imported"] == len(nodes)
