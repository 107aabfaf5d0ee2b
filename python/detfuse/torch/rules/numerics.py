"""PyTorch's settings that decide how exactly it computes, which a trace holds for."""

import os
from typing import Any, NamedTuple

import torch


class Numerics(NamedTuple):
    """The default is plain fp32."""

    autocast: tuple[torch.dtype | None, ...] = (None, None)  # Its type on the CPU and on CUDA.
    tf32_convs: bool = False
    tf32_products: bool = False

    @staticmethod
    def current(with_tf32: bool) -> "Numerics":
        autocast = tuple(
            torch.get_autocast_dtype(it) if torch.is_autocast_enabled(it) else None
            for it in ("cpu", "cuda")
        )
        # cuDNN and cuBLAS obey this variable, whatever PyTorch asks of them.
        if not with_tf32 or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
            return Numerics(autocast)
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        products = _allows_tf32(matmul)
        convs = _allows_tf32(getattr(cudnn, "conv", cudnn)) if cudnn.enabled else products
        return Numerics(autocast, convs, products)


def _allows_tf32(backend: Any) -> bool:
    """Where there is an `fp32_precision`, it tells what either of the two was set to."""
    precision = getattr(backend, "fp32_precision", None)
    return backend.allow_tf32 if precision is None else precision == "tf32"
