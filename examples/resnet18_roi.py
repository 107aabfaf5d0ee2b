"""Runs a pretrained ResNet-18 as a RoI classifier on a photograph, and compares with PyTorch.

The first three stages make the feature map, RoIAlign crops it, and the last stage is the head.
Needs torch, torchvision, timm, onnx and scikit-image, and downloads timm/resnet18.a1_in1k.
"""

import argparse
import json
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import skimage.data
import timm
import timm.data
import torch
import torchvision
from torch import Tensor, nn

BINS, SCALE, RATIO = 14, 1 / 16, 2
TOLERANCE = 1e-2
# On scikit-image's photograph of a cup of coffee, as left, top, right and bottom.
BOXES = [
    (60, 10, 500, 395),
    (165, 15, 415, 305),
    (310, 60, 440, 330),
    (0, 0, 600, 400),
    (480.5, 250.25, 640, 420),
]


class RoiNetwork(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        stem = [net.conv1, net.bn1, net.act1, net.maxpool]
        self.body = nn.Sequential(*stem, net.layer1, net.layer2, net.layer3)
        self.head = net.layer4

    def forward(self, image: Tensor, rois: Tensor) -> Tensor:
        features = self.body(image)
        return self.head(
            torchvision.ops.roi_align(features, rois, BINS, SCALE, RATIO, aligned=True)
        )


def load_inputs(net: nn.Module, count: int) -> dict[str, Tensor]:
    mean, deviation = (np.float32(net.pretrained_cfg[key]) for key in ("mean", "std"))
    pixels = (skimage.data.coffee().astype(np.float32) / 255 - mean) / deviation
    return {
        "image": torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous(),
        "rois": torch.tensor([(0, *box) for box in BOXES])[:count],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detfuse", default="build/detfuse")
    parser.add_argument("--folder", type=Path, default=Path("build/resnet18"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "sim")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")  # The exporter's, about tracing.
    torch.set_grad_enabled(False)

    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    network = RoiNetwork(net).eval()
    torch.onnx.export(
        network,
        tuple(load_inputs(net, 2).values()),
        folder / "model.onnx",
        input_names=["image", "rois"],
        output_names=["features"],
        dynamic_axes={"image": {2: "h", 3: "w"}, "rois": {0: "count"}},
        opset_version=17,
        dynamo=False,
    )
    shared = [folder / "model.onnx", "--precision=fp16", f"--device={options.device}"]
    plan = json.loads(subprocess.check_output([options.detfuse, "explain", *shared, "--json"]))
    kinds = Counter(kernel["kind"] for kernel in plan["kernels"])
    print(f"On {options.device}:", ", ".join(f"{count} {kind}" for kind, count in kinds.items()))

    for count in (2, 0, len(BOXES)):
        inputs = load_inputs(net, count)
        for name, x in inputs.items():
            np.save(folder / f"{name}.npy", x.numpy())
        flags = [f"--input={name}={folder / name}.npy" for name in inputs]
        subprocess.run(
            [options.detfuse, "run", *shared, *flags, f"--output-dir={folder}"], check=True
        )
        got, expected = np.load(folder / "features.npy"), network(**inputs).numpy()
        if got.shape != expected.shape:
            sys.exit(f"detfuse gave {got.shape} and PyTorch {expected.shape}")
        error = np.abs(got - expected).max() / np.abs(expected).max() if count else 0
        print(f"{count} boxes: {list(got.shape)}, off PyTorch by {error:.1e} of the largest value")
        if not error <= TOLERANCE:
            sys.exit(f"That is more than {TOLERANCE}")

    # The host keeps the rest of the model: here, the classifier.
    classes = net.forward_head(torch.from_numpy(got)).argmax(1).tolist()
    for box, label in zip(BOXES, classes, strict=True):
        print(f"  {box}: {timm.data.ImageNetInfo().index_to_description(label)}")


if __name__ == "__main__":
    main()
