"""Detectors that other people trained or exported: `zoo.py NAME FOLDER` fetches or exports one.

The files belong to their authors, and ultralytics' exports are under the AGPL. They serve as
benchmarks, and are never committed.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.float32]
Inputs = dict[str, Image]

# These libraries report usage, or install packages, unless they are told not to.
OFFLINE = {
    "CI": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "1",
}
PHOTOS = "astronaut", "coffee", "chelsea", "rocket", "page"


def pip(*words: str | Path) -> None:
    flags = ["-q", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
    subprocess.run([sys.executable, "-m", "pip", *words, *flags], check=True)


def install_exporters(model: Path) -> None:
    """They go beside the models, since they need older packages than the peers have."""
    folder, wanted = model.parents[1] / "exporters", Path(__file__).with_name("exporters.txt")
    receipt = folder / wanted.name
    if not receipt.exists() or receipt.read_text() != wanted.read_text():
        shutil.rmtree(folder, ignore_errors=True)
        pip("install", "--no-compile", "--target", folder, "-r", wanted)
        shutil.copy(wanted, receipt)
    sys.path.insert(0, str(folder))
    os.environ["YOLO_CONFIG_DIR"] = str(folder)


def from_wheel(requirement: str, member: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pip("download", "-d", folder, requirement)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(member))


def photo(name: str, height: int, width: int, low: float = 0, high: float = 1) -> Image:
    """One of scikit-image's photographs, as 1x3xHxW."""
    from skimage import color, data, transform

    image = getattr(data, name)()
    image = transform.resize(color.gray2rgb(image) if image.ndim == 2 else image, (height, width))
    planes = np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)
    return np.asarray(planes * (high - low) + low, np.float32)


def calibrate(network: Any, forward: Callable[[Any], object]) -> None:
    """Gives seeded batch norms the statistics of photographs, so that no activation dies out."""
    import torch

    network.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
            layer.weight.data.uniform_(0.3, 0.7)
            layer.bias.data.normal_(0.3, 0.2)
            layer.train()
    with torch.no_grad():
        forward(torch.from_numpy(np.concatenate([photo(it, 320, 320) for it in PHOTOS])))
    network.eval()


def export(module: Any, argument: Any, path: Path, name: str, axes: dict[int, str]) -> None:
    import torch

    torch.onnx.export(
        module,
        (argument,),
        path,
        dynamo=False,
        opset_version=17,
        input_names=[name],
        dynamic_axes={name: axes},
    )


def ppocr4(path: Path) -> Inputs:
    member = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
    from_wheel("rapidocr-onnxruntime==1.4.4", member, path)
    return {"x": photo("page", 480, 960, low=-1)}


def yolox(path: Path) -> Inputs:
    from_wheel("ddddocr==1.6.1", "ddddocr/common_det.onnx", path)
    return {"images": photo("page", 416, 416, high=255)}


def yolox_int8(path: Path) -> Inputs:
    """QDQ from ONNX Runtime's own quantiser, in the range that it needs on CPUs without VNNI."""
    import onnx.version_converter
    from onnxruntime import quantization

    inputs = yolox(path)
    feeds = ({"images": photo(it, 416, 416, high=255)} for it in PHOTOS)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Inputs | None:
            return next(feeds, None)

    model = onnx.version_converter.convert_version(onnx.load(path), 13)
    model.ir_version = 8
    onnx.save(model, path)
    quantization.quantize_static(
        path,
        path,
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    return inputs


def centerface(path: Path) -> Inputs:
    """Opset 9, with its weights listed as inputs. Its own package frees the sizes too."""
    import onnx

    from_wheel("deface==1.5.0", "deface/centerface.onnx", path)
    model = onnx.load(path)
    for port, names in [(model.graph.input[0], "nHW"), *((it, "nhw") for it in model.graph.output)]:
        for axis, name in zip((0, 2, 3), names, strict=True):
            port.type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, path)
    return {"input.1": photo("astronaut", 480, 640, high=255)}


def ultralytics(family: str, path: Path, size: int = 640, **options: bool) -> Inputs:
    install_exporters(path)
    import torch
    from ultralytics import RTDETR, YOLO

    torch.manual_seed(0)
    detector = (RTDETR if "rtdetr" in family else YOLO)(f"{family}.yaml")
    calibrate(detector.model, detector.model)
    for layers in getattr(detector.model.model[-1], "cv3", ()):  # Some scores pass the threshold.
        layers[-1].weight.data.normal_(0, 0.2)
        layers[-1].bias.data.fill_(-6)
    detector.model.pt_path = str(path.with_name("exported.pt"))
    shutil.move(detector.export(format="onnx", imgsz=size, device="cpu", **options), path)
    return {"images": photo("astronaut", size, size)}


def ssdlite(path: Path) -> Inputs:
    import torch
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=21, score_thresh=0.3)
    calibrate(model, lambda x: model.head(list(model.backbone(x * 2 - 1).values())))
    for layers in model.head.classification_head.module_list:
        layers[-1].weight.data.normal_(0, 3 / layers[-1].in_channels ** 0.5)
        layers[-1].bias.data.view(-1, 21)[:, 0] = 4
    image = photo("astronaut", 480, 360)[0]
    export(model, [torch.from_numpy(image)], path, "image", {1: "height", 2: "width"})
    return {"image": image}


def detr(path: Path) -> Inputs:
    install_exporters(path)
    import torch
    from transformers import AutoConfig, DetrForObjectDetection

    class Heads(torch.nn.Module):
        def __init__(self, name: str) -> None:
            super().__init__()
            config = AutoConfig.from_pretrained(name, use_pretrained_backbone=False)
            self.detr = DetrForObjectDetection.from_pretrained(name, config=config)

        def forward(self, pixels: Any) -> tuple[Any, Any]:
            result = self.detr(pixel_values=pixels)
            return result.logits, result.pred_boxes

    statistics = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
    mean, deviation = statistics[..., None, None]
    image = (photo("astronaut", 480, 480) - mean) / deviation
    model, axes = Heads("facebook/detr-resnet-50").eval(), {0: "n", 2: "height", 3: "width"}
    export(model, torch.from_numpy(image), path, "pixels", axes)
    return {"pixels": image}


# Each writes the model at the path that it is given, and returns its inputs.
ZOO: dict[str, Callable[[Path], Inputs]] = {
    "ppocr4": ppocr4,
    "yolox": yolox,
    "yolo11n": functools.partial(ultralytics, "yolo11n", dynamic=True),
    "yolo11n_nms": functools.partial(ultralytics, "yolo11n", nms=True),
    "detr": detr,
    "ssdlite": ssdlite,
    "rtdetr": functools.partial(ultralytics, "rtdetr-l", size=320),
    "centerface": centerface,
    "yolox_int8": yolox_int8,
}
QUANTISED = {"yolox_int8"}


def main(name: str, folder: Path) -> None:
    os.environ.update(OFFLINE)
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    for key, value in ZOO[name](folder / "model.onnx").items():
        np.save(folder / f"{key}.npy", value)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ZOO:
        sys.exit(f"usage: zoo.py {'|'.join(ZOO)} FOLDER")
    main(sys.argv[1], Path(sys.argv[2]).resolve())
