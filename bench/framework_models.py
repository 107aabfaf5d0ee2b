"""Models of ultralytics, mmdet, detectron2, NNCF and TorchScript, each as its users call it.

Each function imports its own framework, since no one environment holds them all.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torchvision
from detectors import Detections, calibrate, detector, load_pretrained, picture

MMDET = {
    "mask_rcnn": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
    "dcn": "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "dcnv2": "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
}
PANOPTIC = "Misc/panoptic_fpn_R_101_dconv_cascade_gn_3x.yaml"


def yolo(name: str = "yolo11n") -> Any:
    """The wrapper, whose `model` is the network. A photograph gives it some detections."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    wrapper = YOLO(f"{name}.yaml")
    network, image = wrapper.model.eval(), picture(640, 640, True)[None]
    calibrate(network, lambda: network(image), getattr(head := network.model[-1], "dfl", None))
    for path, layer in head.named_modules():
        if (
            "cv3" in path
            and getattr(layer, "out_channels", 0) == head.nc
            and layer.bias is not None
        ):
            layer.bias.data.fill_(-4.5)
    return wrapper


def yolo_detections(wrapper: Any, image: torch.Tensor, **options: Any) -> Detections:
    pixels = (image * 255).byte().flip(0).permute(1, 2, 0).contiguous().numpy()
    return yolo_boxes(wrapper.predict(pixels, device="cpu", verbose=False, **options))


def yolo_boxes(results: Sequence[Any]) -> Detections:
    boxes = results[0].boxes
    return {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls}


def mmdet(config: str, **options: Any) -> Any:
    """`options` replace items of its configuration, by their dotted names."""
    import mmcv

    mmcv.__version__ = "2.1.0"  # mmdet 3.3 asks for a version below 2.2, but works with that.
    import mmdet
    from mmdet.registry import MODELS
    from mmengine import Config, init_default_scope

    init_default_scope("mmdet")
    settings = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / config)
    settings.merge_from_dict({"model.backbone.init_cfg": None, **options})
    torch.manual_seed(0)
    (model := MODELS.build(settings.model)).eval()
    calibrate(model, lambda: mmdet_detections(model, picture(320, 480, True)))
    return model


def mmdet_detections(model: Any, image: torch.Tensor) -> Detections:
    from mmdet.structures import DetDataSample

    size = tuple(image.shape[1:])
    sample = DetDataSample(metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1, 1)})
    (result,) = model.test_step({"inputs": [image * 255], "data_samples": [sample]})
    found = result.pred_instances
    return {"boxes": found.bboxes, "scores": found.scores, "labels": found.labels}


def detectron2(config: str, **options: Any) -> Any:
    """`options` replace items of its configuration, by their dotted names."""
    from detectron2 import model_zoo
    from detectron2.modeling import build_model

    settings = model_zoo.get_config(config)
    settings.merge_from_list(
        [it for item in ({"MODEL.DEVICE": "cpu"} | options).items() for it in item]
    )
    torch.manual_seed(0)
    model = build_model(settings).eval()
    calibrate(model, lambda: detectron2_detections(model, picture(320, 480, True)))
    return model


def detectron2_detections(model: Any, image: torch.Tensor) -> Detections:
    found = model([{"image": image * 255}])[0]["instances"]
    return {"boxes": found.pred_boxes.tensor, "scores": found.scores, "labels": found.pred_classes}


def quantised(model: Any, samples: Sequence[Any], **options: Any) -> Any:
    import nncf

    return nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), **options).eval()


def nncf_mask_rcnn(size: tuple[int, int], pretrained: bool, **options: Any) -> Any:
    """All of it is quantised, its heads too."""
    model = detector("maskrcnn_resnet50_fpn", pretrained, **options)
    return quantised(model, [picture(*size, pretrained)[None]], fast_bias_correction=True)


def scripted_inception() -> Any:
    """Trained, saved and loaded without its source."""
    model = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
    load_pretrained(model, "inception_v3")
    torch.jit.save(torch.jit.script(model.eval()), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))
