"""Compiles object detectors, for NVIDIA GPUs and CPUs.

`compile` takes a model file. `detfuse.torch` speeds up PyTorch modules, and `detfuse.ort`
ONNX Runtime's sessions.
"""

import importlib
from typing import TYPE_CHECKING

from ._compile import compile
from ._model import Model, Outputs, Port
from ._native import version as __version__
from ._reports import DamagedError, Error, InvalidError, UnavailableError

if TYPE_CHECKING:
    from . import ort

__all__ = [
    "DamagedError",
    "Error",
    "InvalidError",
    "Model",
    "Outputs",
    "Port",
    "UnavailableError",
    "__version__",
    "compile",
    "ort",
]


def __getattr__(name: str) -> object:
    """These are imported on first use, which keeps a start short. Only one needs PyTorch."""
    if name in ("ort", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
