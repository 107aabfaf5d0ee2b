"""Writes the trained facebook/detr-resnet-50 as ONNX, for detect.py: `export.py FOLDER`.

It downloads 167 MB of weights from Hugging Face, and builds the graph from them with no framework.
Needs huggingface_hub, safetensors, onnx and numpy.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

NAME = "facebook/detr-resnet-50"
Weights = dict[str, NDArray[Any]]
Config = dict[str, Any]


class Graph:
    """ONNX nodes over a checkpoint. A value is a name, and a layer is the prefix of its weights."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []

    def op(self, kind: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        """An operand that is not a name becomes a constant. The result has the node's name."""
        name = name or f"{kind.lower()}_{len(self.nodes)}"
        inputs = [it if isinstance(it, str) else self.constant(it) for it in operands]
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.stored.append(numpy_helper.from_array(array, f"constant_{len(self.stored)}"))
        return self.stored[-1].name

    def has(self, layer: str) -> bool:
        return any(key.startswith(f"{layer}.") for key in self.weights)

    def layers(self, prefix: str, first: int = 0) -> Iterator[str]:
        """The numbered layers that the checkpoint has."""
        return takewhile(self.has, (f"{prefix}{i}" for i in count(first)))

    def parameters(self, layer: str) -> list[NDArray[Any]]:
        keys = (f"{layer}.{it}" for it in ("weight", "bias", "running_mean", "running_var"))
        return [self.weights[key] for key in keys if key in self.weights]

    def layer(self, kind: str, x: str, layer: str, **attributes: Any) -> str:
        return self.op(kind, x, *self.parameters(layer), name=brief(layer), **attributes)

    def conv(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        pad = self.weights[f"{conv}.weight"].shape[-1] // 2
        x = self.layer("Conv", x, conv, strides=[stride] * 2, pads=[pad] * 4)
        return self.layer("BatchNormalization", x, norm)

    def linear(self, x: str, layer: str) -> str:
        weight, bias = self.parameters(layer)
        return self.op("Add", self.op("MatMul", x, weight.T, name=brief(layer)), bias)


def brief(layer: str) -> str:
    return layer.removeprefix("model.").replace("conv_encoder.model.", "")


def resnet(g: Graph, image: str) -> str:
    root = "model.backbone.conv_encoder.model"
    x = g.op("Relu", g.conv(image, f"{root}.conv1", f"{root}.bn1", stride=2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for depth, stage in enumerate(g.layers(f"{root}.layer", first=1)):
        for i, block in enumerate(g.layers(f"{stage}.")):
            stride = 2 if depth > 0 and i == 0 else 1
            y = g.op("Relu", g.conv(x, f"{block}.conv1", f"{block}.bn1"))
            y = g.op("Relu", g.conv(y, f"{block}.conv2", f"{block}.bn2", stride))
            y = g.conv(y, f"{block}.conv3", f"{block}.bn3")
            if g.has(f"{block}.downsample"):
                x = g.conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = g.op("Relu", g.op("Add", y, x))
    return x


def positions(g: Graph, shape: str, width: int) -> str:
    """Sines and cosines of each cell's row, then of its column, as [1, cells, width]."""
    channel = np.arange(width)
    half = width // 2
    rates = 2 * np.pi / 10000 ** (channel % half // 2 * 2 / half)
    angles: Any = channel % half % 2 * np.pi / 2  # This phase makes every other sine a cosine.
    for axis, spread, mine in ((3, [1], channel >= half), (2, [1, 2], channel < half)):
        extent = g.op("Gather", shape, axis)
        places = g.op("Cast", g.op("Range", 0, extent, 1), to=TensorProto.FLOAT)
        shares = g.op("Div", g.op("Add", places, 1.0), g.op("Cast", extent, to=TensorProto.FLOAT))
        angles = g.op("Add", g.op("Mul", g.op("Unsqueeze", shares, spread), rates * mine), angles)
    return g.op("Reshape", g.op("Sin", angles), [1, -1, width])


def attend(g: Graph, layer: str, heads: int, x: str, query: str, key: str, value: str) -> str:
    """Adds the attention's result to `x`, and normalises the sum."""
    width = len(g.weights[f"{layer}.q_proj.weight"])

    def split(tokens: str, order: list[int]) -> str:
        return g.op("Transpose", g.op("Reshape", tokens, [0, 0, heads, width // heads]), perm=order)

    query = g.op("Mul", g.linear(query, f"{layer}.q_proj"), (width // heads) ** -0.5)
    key, value = g.linear(key, f"{layer}.k_proj"), g.linear(value, f"{layer}.v_proj")
    shares = g.op("Softmax", g.op("MatMul", split(query, [0, 2, 1, 3]), split(key, [0, 2, 3, 1])))
    y = g.op("Transpose", g.op("MatMul", shares, split(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = g.linear(g.op("Reshape", y, [0, 0, width]), f"{layer}.out_proj")
    return g.layer("LayerNormalization", g.op("Add", x, y), f"{layer}_layer_norm")


def feed_forward(g: Graph, layer: str, x: str) -> str:
    y = g.linear(g.op("Relu", g.linear(x, f"{layer}.fc1")), f"{layer}.fc2")
    return g.layer("LayerNormalization", g.op("Add", x, y), f"{layer}.final_layer_norm")


def transformer(g: Graph, features: str, config: Config) -> str:
    """One vector for each query, as [n, queries, width]."""
    queries = g.weights["model.query_position_embeddings.weight"]
    shape, width = g.op("Shape", features), queries.shape[1]
    places = positions(g, shape, width)
    cells = g.op("Transpose", g.op("Reshape", features, [0, width, -1]), perm=[0, 2, 1])
    heads = config["encoder_attention_heads"]
    for layer in g.layers("model.encoder.layers."):
        placed = g.op("Add", cells, places)
        cells = attend(g, f"{layer}.self_attn", heads, cells, placed, placed, cells)
        cells = feed_forward(g, layer, cells)

    keys, asked = g.op("Add", cells, places), g.constant(queries)
    x = g.op("Expand", 0.0, g.op("Concat", g.op("Gather", shape, [0]), queries.shape, axis=0))
    heads = config["decoder_attention_heads"]
    for layer in g.layers("model.decoder.layers."):
        placed = g.op("Add", x, asked)
        x = attend(g, f"{layer}.self_attn", heads, x, placed, placed, x)
        x = attend(g, f"{layer}.encoder_attn", heads, x, g.op("Add", x, asked), keys, cells)
        x = feed_forward(g, layer, x)
    return g.layer("LayerNormalization", x, "model.decoder.layernorm")


def decode(g: Graph, x: str) -> None:
    """A query gives a box, as shares of the image, a score and a label."""
    classes = g.op("Softmax", g.linear(x, "class_labels_classifier"))
    classes = g.op("Slice", classes, [0], [-1], [2])  # The last is "no object".
    g.op("ReduceMax", classes, name="scores", axes=[2], keepdims=0)
    g.op("ArgMax", classes, name="labels", axis=2, keepdims=0)
    *hidden, last = g.layers("bbox_predictor.layers.")
    for layer in hidden:
        x = g.op("Relu", g.linear(x, layer))
    x = g.op("Sigmoid", g.linear(x, last))
    centres = g.op("Slice", x, [0], [2], [2])
    reach = g.op("Mul", g.op("Slice", x, [2], [4], [2]), 0.5)
    g.op("Concat", g.op("Sub", centres, reach), g.op("Add", centres, reach), name="boxes", axis=2)


def build(weights: Weights, config: Config) -> onnx.ModelProto:
    g = Graph(weights)
    features = g.layer("Conv", resnet(g, "image"), "model.input_projection")
    decode(g, transformer(g, features, config))
    port, queries = helper.make_tensor_value_info, config["num_queries"]
    inputs = [port("image", TensorProto.FLOAT, ["n", 3, "height", "width"])]
    outputs = [
        port("boxes", TensorProto.FLOAT, ["n", queries, 4]),
        port("scores", TensorProto.FLOAT, ["n", queries]),
        port("labels", TensorProto.INT64, ["n", queries]),
    ]
    graph = helper.make_graph(g.nodes, "detr", inputs, outputs, g.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def export(weights: Weights, config: Config, folder: Path) -> None:
    """detr.onnx appears last and by a rename, so a folder that has it is complete."""
    names = [config["id2label"][str(i)] for i in range(len(config["id2label"]))]
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in (
        ("labels.txt", "".join(f"{it}\n" for it in names).encode()),
        ("detr.onnx", build(weights, config).SerializeToString()),
    ):
        partial = folder / f"{name}.partial"
        partial.write_bytes(data)
        partial.replace(folder / name)


def download() -> tuple[Weights, Config]:
    from huggingface_hub import hf_hub_download, logging
    from safetensors.numpy import load_file

    logging.get_logger().setLevel("ERROR")  # It reports each retry.
    try:
        config, weights = (hf_hub_download(NAME, it) for it in ("config.json", "model.safetensors"))
    except Exception as error:  # The client passes on those of its own network libraries.
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0].rstrip(".").removesuffix(": None")
        sys.exit(f"Could not download {NAME} from Hugging Face: {reason or type(cause).__name__}.")
    return load_file(weights), json.loads(Path(config).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for detr.onnx and labels.txt")
    folder = parser.parse_args().folder
    export(*download(), folder)


if __name__ == "__main__":
    main()
