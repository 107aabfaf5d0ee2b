"""A model with an operator that is not supported, and torchvision's pooler."""

import shutil

import onnx
from blocks import ROOT

proto = onnx.load("detector.onnx")
next(it for it in proto.graph.node if it.name == "body_relu").op_type = "Celu"
onnx.save(proto, "with_celu.onnx")
shutil.copy(ROOT / "tests/exports/data/torchvision_pooler.traced.onnx", "pooler.onnx")
