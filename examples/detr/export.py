"""Writes the trained facebook/detr-resnet-50 as ONNX, for detect.py: `export.py FOLDER`.

Needs torch, transformers, timm and onnx, and downloads 167 MB of weights from Hugging Face.
"""

import argparse
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

NAME = "facebook/detr-resnet-50"


class Detector(nn.Module):
    """DETR and its decoding. A query gives a box, as shares of the image, a score and a label."""

    def __init__(self, detr: nn.Module) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.detr(pixel_values=image)
        scores, labels = found.logits.softmax(-1)[..., :-1].max(-1)  # The last is "no object".
        centres, sizes = found.pred_boxes[..., :2], found.pred_boxes[..., 2:]
        return torch.cat([centres - sizes / 2, centres + sizes / 2], -1), scores, labels


def export(detr: nn.Module, names: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer's, about checks of shapes.
        torch.onnx.export(
            Detector(detr).eval(),
            (torch.zeros(1, 3, 96, 128),),
            folder / "detr.onnx",
            input_names=["image"],
            output_names=["boxes", "scores", "labels"],
            dynamic_axes={"image": {0: "n", 2: "height", 3: "width"}},
            opset_version=17,
            dynamo=False,
        )
    (folder / "labels.txt").write_text("\n".join(names) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for detr.onnx and labels.txt")
    folder = parser.parse_args().folder

    from transformers import AutoConfig, DetrForObjectDetection

    # The checkpoint has the backbone's weights too.
    config = AutoConfig.from_pretrained(NAME, use_pretrained_backbone=False)
    detr = DetrForObjectDetection.from_pretrained(NAME, config=config)
    export(detr, [config.id2label[i] for i in range(config.num_labels)], folder)


if __name__ == "__main__":
    main()
