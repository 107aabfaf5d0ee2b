"""detfuse for PyTorch: `model = detfuse.torch.optimize(model)`."""

from . import ops
from .dynamo import backend
from .modules import optimize
from .ops import MultiScaleRoIAlign, ROIAlign, RoIAlign, deform_conv2d, ps_roi_align, roi_align
from .report import Explanation, explain

__all__ = [
    "Explanation",
    "MultiScaleRoIAlign",
    "ROIAlign",
    "RoIAlign",
    "backend",
    "deform_conv2d",
    "explain",
    "ops",
    "optimize",
    "ps_roi_align",
    "roi_align",
]
