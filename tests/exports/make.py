"""Exports the models that tests/cli/test_exports.py runs: `make.py FOLDER [NAME...]`.

Each gets NAME.EXPORTER.onnx, and NAME.npz with its inputs and torch's results. Needs torch 2.10,
torchvision, onnx and onnxscript.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import detector_parts as parts
import numpy as np
import onnx
import torch

MODELS = {
    "torchvision_pooler": partial(parts.torchvision_pooler, 1, 4),
    "torchvision_pooler_two_images": partial(parts.torchvision_pooler, 2, 3),
    "detectron2_pooler": parts.detectron2_pooler,
    "mmdet_pooler": partial(parts.mmdet_pooler, False),
    "mmdet_pooler_by_mask": partial(parts.mmdet_pooler, True),
    "roi_align": parts.roi_align,
    "ps_roi_align": partial(parts.ps_roi_align, 2),
    "ps_roi_align_adaptive": partial(parts.ps_roi_align, 0),
    "deform_conv_batch_1": partial(parts.deform_conv, 1, False),
    "deform_conv_batch_33": partial(parts.deform_conv, 33, True),
    "fpn": parts.fpn,
    "rpn_head": parts.rpn_head,
    "box_decode": parts.box_decode,
    "strided_box_decode": parts.strided_box_decode,
    "box_head": parts.box_head,
    "mask_head": parts.mask_head,
    "semantic_head": parts.semantic_head,
    "padded_stem": parts.padded_stem,
    "inverted_residual": parts.inverted_residual,
}


def symbols(name):
    """Image sizes and RoI counts stay symbolic."""
    if name in ("p0", "p1", "p2", "p3"):
        return {2: f"h_{name}", 3: f"w_{name}"}
    if name in ("x", "offsets", "mask"):
        return {}
    return {0: "count" + name.lstrip("abcdefghijklmnopqrstuvwxyz")}


def export(module, inputs, outputs, exporter, path):
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    arguments = tuple(inputs.values())
    if exporter == "dynamo":
        sizes = torch.export.ShapesCollection()
        for name, x in inputs.items():
            sizes[x] = {
                axis: torch.export.Dim(symbol) if axis == 0 else torch.export.Dim.AUTO
                for axis, symbol in symbols(name).items()
            }
        program = torch.onnx.export(module, arguments, dynamic_shapes=sizes, verbose=False, **names)
        proto = program.model_proto
    else:
        axes = {name: symbols(name) for name in inputs}
        opset = 19 if "offsets" in inputs else 17
        torch.onnx.export(
            module, arguments, path, dynamo=False, opset_version=opset, dynamic_axes=axes, **names
        )
        proto = onnx.load(path)
    graph = proto.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.value_info]:
        del part.metadata_props[:]  # Stack traces.
    onnx.save(proto, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for name in options.names or MODELS:
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
        for weight in module.eval().parameters():
            weight.normal_(std=0.3)
        results = module(*inputs.values())
        results = results if isinstance(results, tuple) else [results]
        outputs = {f"out{i}": y for i, y in enumerate(results)}
        np.savez(options.folder / f"{name}.npz", **inputs, **outputs)
        # Untraced, torchvision pads by assigning to slices, which detfuse does not import.
        for exporter in ("traced",) if name == "padded_stem" else ("traced", "dynamo"):
            try:
                export(
                    module, inputs, outputs, exporter, options.folder / f"{name}.{exporter}.onnx"
                )
            except torch.onnx.OnnxExporterError:
                print(f"torch cannot export {name} with {exporter}")


if __name__ == "__main__":
    main()
