"""A whole detector in little: a conv, a threshold, NMS, and a head on the rows that are kept."""

import numpy as np
import onnxruntime
from cli_harness import model, node, noise

OUTPUTS = ["labels", "boxes", "places"]
MOST_KEPT = 12


def detector():
    """`places` is bounded along axis 1, and the others along axis 0."""
    lists = {"flat": [13, -1], "batched": [1, -1, 4], "classes": [1, 1, -1], "most": [MOST_KEPT]}
    lists |= {"zero": [0], "one": [1], "five": [5], "first": 0, "third": 2}
    weights = {name: np.array(it, np.int64) for name, it in lists.items()}
    weights |= {"w": noise(13, 8, 3, 3) / 8, "head": noise(13, 6)}
    weights |= {"threshold": np.float32(0.6), "iou": np.float32([0.3])}
    nodes = [
        node("Conv", "x,w", "map", name="stem", pads=[1] * 4),
        node("Reshape", "map,flat", "columns"),
        node("Transpose", "columns", "rows"),
        node("Gather", "rows,first", "logits", axis=1),
        node("Sigmoid", "logits", "scores"),
        node("Greater", "scores,threshold", "sure"),
        node("NonZero", "sure", "places", name="threshold"),
        node("Squeeze", "places,zero", "found"),
        node("Gather", "rows,found", "picked"),
        node("Gather", "scores,found", "picked_scores"),
        node("Slice", "picked,one,five,one", "corners"),
        node("Reshape", "corners,batched", "nms_boxes"),
        node("Reshape", "picked_scores,classes", "nms_scores"),
        node("NonMaxSuppression", "nms_boxes,nms_scores,most,iou", "triples", name="nms"),
        node("Gather", "triples,third", "kept", axis=1),
        node("Gather", "corners,kept", "boxes"),
        node("Gather", "picked,kept", "features"),
        node("MatMul", "features,head", "sums", name="head"),
        node("Tanh", "sums", "labels"),
    ]
    return model(nodes, busy(), weights, outputs=OUTPUTS, shapes={"x": [1, 8, "h", "w"]})


def busy(height=6, width=7):
    return {"x": noise(1, 8, height, width)}


def blank(height=6, width=7):
    """It has no detection."""
    return {"x": np.zeros((1, 8, height, width), np.float32)}


def expected(inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    results = onnxruntime.InferenceSession(detector().SerializeToString(), options).run(
        None, inputs
    )
    assert (len(results[0]) > 1) == inputs["x"].any()
    return results
