"""The files that the manual's examples take for the reader's own."""

import shutil

import numpy as np
from cli_harness import EXPORTS, ROOT, model, node, noise
from onnx import TensorProto, helper
from PIL import Image


def detector():
    """`image` is f32[1,3,height,width], and NMS keeps up to 20 `boxes`, `scores` and `labels`."""
    lists = {"flat": [7, -1], "batched": [1, -1, 4], "one_class": [1, 1, -1], "most": [20]}
    lists |= {"zero": [0], "one": [1], "two": [2], "four": [4], "seven": [7], "third": 2}
    weights = {name: np.array(it, np.int64) for name, it in lists.items()}
    weights |= {"w1": noise(16, 3, 3, 3) / 3, "w2": noise(32, 16, 3, 3) / 8, "b1": noise(16)}
    weights |= {"w3": noise(7, 32, 1, 1) / 4, "iou": np.float32([0.5]), "least": np.float32([0.5])}
    weights |= {"reach": np.float32(30)}
    halving = {"strides": [2, 2], "pads": [1] * 4}
    nodes = [
        node("Conv", "image,w1,b1", "stem_out", name="stem", **halving),
        node("Relu", "stem_out", "stem_act", name="stem_relu"),
        node("Conv", "stem_act,w2", "body_out", name="body", **halving),
        node("Relu", "body_out", "features", name="body_relu"),
        node("Conv", "features,w3", "logits", name="head"),
        node("Sigmoid", "logits", "shares", name="head_sigmoid"),
        node("Reshape", "shares,flat", "columns"),
        node("Transpose", "columns", "rows"),
        node("Slice", "rows,zero,two,one", "starts"),
        node("Slice", "rows,two,four,one", "sizes"),
        node("Add", "starts,sizes", "ends"),
        node("Concat", "starts,ends", "corners", axis=1),
        node("Mul", "corners,reach", "all_boxes"),
        node("Slice", "rows,four,seven,one", "class_scores"),
        node("ReduceMax", "class_scores", "all_scores", axes=[1], keepdims=0),
        node("ArgMax", "class_scores", "all_labels", axis=1, keepdims=0),
        node("Reshape", "all_boxes,batched", "nms_boxes"),
        node("Reshape", "all_scores,one_class", "nms_scores"),
        node("NonMaxSuppression", "nms_boxes,nms_scores,most,iou,least", "triples", name="nms"),
        node("Gather", "triples,third", "kept", axis=1),
        *(node("Gather", f"all_{it},kept", it) for it in ("boxes", "scores", "labels")),
    ]
    shapes = {"image": [1, 3, "height", "width"]}
    proto = model(nodes, {"image": noise(1, 3, 8, 8)}, weights, outputs=(), shapes=shapes)
    proto.graph.output.extend(
        [
            helper.make_tensor_value_info("boxes", TensorProto.FLOAT, ["found", 4]),
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["found"]),
            helper.make_tensor_value_info("labels", TensorProto.INT64, ["found"]),
        ]
    )
    return proto


def write(folder):
    photo = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(photo).save(folder / "photo.jpg")
    np.save(folder / "image.npy", np.float32(photo.transpose(2, 0, 1)[None] / 255).copy())
    (folder / "detector.onnx").write_bytes(detector().SerializeToString())
    shutil.copy(EXPORTS / "mask_head.dynamo.onnx", folder / "mask_head.onnx")
    shutil.copytree(ROOT / "examples", folder / "examples")
