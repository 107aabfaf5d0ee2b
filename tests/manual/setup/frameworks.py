from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
import torchvision
from torch import Tensor, nn


@torch.library.custom_op("my_extension::crop_forward", mutates_args=())
def crop_forward(features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
    return torchvision.ops.roi_align(features, rois, size, scale, 2, True)


my_extension = SimpleNamespace(crop_forward=crop_forward)
network = nn.Conv2d(3, 16, 3)
image = torch.rand(1, 3, 32, 32)
calibration_images = [image]
torch.jit.script(network).save("model.pt")

if find_spec("ultralytics"):
    import ultralytics

    ultralytics.YOLO("yolo11n.yaml").save("yolo11n.pt")
if found := find_spec("mmdet"):
    configs = Path(found.origin).parent / ".mim/configs"
    config, checkpoint = configs / "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py", None
if find_spec("detectron2"):
    from detectron2 import model_zoo

    cfg = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE, cfg.INPUT.MIN_SIZE_TEST = "", "cpu", 64
    cfg.MODEL.RPN.POST_NMS_TOPK_TEST = 10
