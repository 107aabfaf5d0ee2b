"""detfuse for PyTorch: `model = detfuse.torch.optimize(model)`."""

# ruff: noqa: E402
import torch as _torch

if _torch.torch_version.TorchVersion(_torch.__version__) < (2, 7):  # type: ignore[operator]
    raise ImportError(f"detfuse.torch needs PyTorch 2.7 or later, and this is {_torch.__version__}")

from . import ops
from .capture.equivalents import register_equivalent
from .dynamo import backend
from .ops import (
    MultiScaleRoIAlign,
    ROIAlign,
    RoIAlign,
    deform_conv2d,
    ps_roi_align,
    roi_align,
    roi_align_rotated,
    roi_pool,
)
from .report import Explanation, explain
from .twin import optimize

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
    "register_equivalent",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
]
