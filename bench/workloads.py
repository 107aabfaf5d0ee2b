"""Subgraphs of detectors, at the sizes of an 800x1344 image. Weights are seeded noise."""

import copy
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

HEIGHT, WIDTH, STRIDE = 800, 1344, 8


@dataclass
class Workload:
    module: nn.Module
    inputs: dict[str, Tensor]
    peer_name: str
    # What a careful PyTorch user would deploy, and its arguments.
    peer: nn.Module
    peer_inputs: list[Tensor]


def feature_map(channels: int) -> Tensor:
    return torch.randn(1, channels, HEIGHT // STRIDE, WIDTH // STRIDE)


class RpnHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shared = nn.Conv2d(256, 256, 3, padding=1)
        self.objectness = nn.Conv2d(256, 3, 1)
        self.offsets = nn.Conv2d(256, 12, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.shared(x).relu_()
        return self.objectness(x).sigmoid_(), self.offsets(x)


def rpn_head() -> Workload:
    module, x = RpnHead().eval(), feature_map(256)
    return Workload(module, {"p3": x}, "cuDNN", module, [x])


def bottleneck() -> Workload:
    module = torchvision.models.resnet.Bottleneck(512, 128, norm_layer=FrozenBatchNorm2d).eval()
    folded = copy.deepcopy(module)
    for i in (1, 2, 3):
        norm, conv = getattr(module, f"bn{i}"), getattr(folded, f"conv{i}")
        norm.weight.uniform_(0.5, 2)
        norm.bias.normal_(std=0.1)
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        setattr(folded, f"bn{i}", nn.Identity())
    x = feature_map(512)
    return Workload(module, {"x": x}, "cuDNN", folded, [x])


class Pooler(nn.Module):
    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        return torchvision.ops.roi_align(x, rois, 7, 1 / STRIDE, sampling_ratio=2, aligned=True)


class OnnxRoiAlign(torch.autograd.Function):
    """Exports as the one ONNX node, with boxes and batch indices apart."""

    @staticmethod
    def forward(_: object, x: Tensor, boxes: Tensor, batch: Tensor) -> Tensor:
        return Pooler()(x, torch.cat([batch[:, None].float(), boxes], 1))

    @staticmethod
    def symbolic(graph: "torch.Graph", *operands: "torch.Value") -> "torch.Value":
        sizes = {"output_height_i": 7, "output_width_i": 7, "sampling_ratio_i": 2}
        return graph.op("RoiAlign", *operands, spatial_scale_f=1 / STRIDE, **sizes)


class ExportedPooler(nn.Module):
    def forward(self, x: Tensor, boxes: Tensor, batch: Tensor) -> Tensor:
        return OnnxRoiAlign.apply(x, boxes, batch)


def roi_align() -> Workload:
    """1,000 boxes whose sides are log-uniform from 32 to 448 pixels."""
    count = 1000
    sides = torch.empty(count, 2).uniform_(math.log(32), math.log(448)).exp()
    corners = torch.rand(count, 2) * (torch.tensor([WIDTH, HEIGHT]) - sides)
    boxes, x = torch.cat([corners, corners + sides], 1), feature_map(256)
    inputs = {"p3": x, "boxes": boxes, "batch": torch.zeros(count, dtype=torch.int64)}
    rois = torch.cat([torch.zeros(count, 1), boxes], 1)
    return Workload(ExportedPooler(), inputs, "torchvision", Pooler(), [x, rois])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "rpn_head": rpn_head,
    "bottleneck": bottleneck,
    "roi_align": roi_align,
}


def export(workload: Workload, folder: Path) -> dict[str, Tensor]:
    """Writes model.onnx and the inputs. Returns the peer's results, in fp32 on the CPU."""
    results = workload.peer(*workload.peer_inputs)
    expected = {
        f"out{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])
    }
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # The exporter's, about tracing.
        torch.onnx.export(
            workload.module,
            tuple(workload.inputs.values()),
            folder / "model.onnx",
            input_names=list(workload.inputs),
            output_names=list(expected),
            opset_version=17,
            dynamo=False,
        )
    for name, x in workload.inputs.items():
        np.save(folder / f"{name}.npy", x.numpy())
    return expected


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in WORKLOADS:
        sys.exit(f"usage: workloads.py {'|'.join(WORKLOADS)} FOLDER")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    export(WORKLOADS[sys.argv[1]](), Path(sys.argv[2]))
