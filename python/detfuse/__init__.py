"""Compiles object detectors, for NVIDIA GPUs and CPUs.

`compile` takes a model file. `detfuse.torch` speeds up PyTorch modules, and `detfuse.ort`
ONNX Runtime's sessions.
"""

import importlib

from . import ort
from ._compile import compile
from ._model import Model, Outputs, Port
from ._native import version as __version__
from ._reports import DamagedError, Error, InvalidError, UnavailableError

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
    """`detfuse.torch` is imported on first use, since only it needs PyTorch."""
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
