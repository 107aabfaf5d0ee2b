"""What a call needs of its tensors' library: a view of them, memory, a stream and threads."""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._reports import InvalidError

# The IR's element types, as array libraries name them.
DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}
CUDA_DEVICES = (2, 13)  # DLPack's codes for device and managed memory.
LEGACY_STREAM = 1


class Library:
    """Any library's tensors on the host. Results are NumPy arrays."""

    gpu: int | None = None
    stream = 0
    threads = 0
    openmp = 0
    lends = False  # Whether the workspace should come from `empty`.

    def export(self, tensor: Any) -> object:
        return tensor if hasattr(tensor, "__dlpack__") else np.asarray(tensor)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int]) -> Any:
        """`order` lists the axes from the outermost in memory."""
        if dtype == "bfloat16":
            raise InvalidError("NumPy has no bfloat16; pass torch tensors, or `out` to `run`")
        return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


class OnGpu(Library):
    """Such as CuPy. Results come from the library's own `empty`."""

    def __init__(self, sample: Any, stream: int | None) -> None:
        self.module = importlib.import_module(type(sample).__module__.partition(".")[0])
        self.device: Any = getattr(sample, "device", None)
        self.gpu, self.stream = sample.__dlpack_device__()[1], stream or 0

    def export(self, tensor: Any) -> object:
        if not _is_on_gpu(tensor):
            return super().export(tensor)
        return tensor.__dlpack__(stream=self.stream or LEGACY_STREAM)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int]) -> Any:
        if not hasattr(self.module, "empty"):
            raise InvalidError(f"{self.module.__name__} has no `empty`; pass `out` to `run`")
        with self.device if hasattr(self.device, "__enter__") else contextlib.nullcontext():
            array = self.module.empty(tuple(shape[axis] for axis in order), dtype=dtype)
        return (
            array if list(order) == sorted(order) else array.transpose(*np.argsort(order).tolist())
        )


class Torch(Library):
    """Work goes to PyTorch's current stream or, on the CPU, to its own threads."""

    def __init__(self, device: Any, stream: int | None = None) -> None:
        self.torch, self.device = sys.modules["torch"], device
        if device.type == "cuda":
            self.gpu = device.index
            current = self.torch.cuda.current_stream(device).cuda_stream
            self.stream = current if stream is None else stream
            self.lends = self.stream == current  # Its allocator orders memory by that stream.
        elif device.type == "cpu":
            self.threads, self.openmp = self.torch.get_num_threads(), _openmp()
        else:
            raise InvalidError(f"tensors on {device} are not supported")

    def export(self, tensor: Any) -> object:
        if not isinstance(tensor, self.torch.Tensor):
            return super().export(tensor)
        return self.torch.utils.dlpack.to_dlpack(tensor.resolve_neg())

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int]) -> Any:
        element = getattr(self.torch, dtype)
        return self.torch.empty_permuted(shape, order, dtype=element, device=self.device)


@functools.cache
def _openmp() -> int:
    """Two pools on the same cores would spin against each other."""
    parallel = getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(parallel or 0, ctypes.c_void_p).value or 0


def _is_on_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in CUDA_DEVICES


def library_of(sample: Any, stream: int | None) -> Library:
    torch = sys.modules.get("torch")
    if torch and isinstance(sample, torch.Tensor):
        return Torch(sample.device, stream)
    return OnGpu(sample, stream) if _is_on_gpu(sample) else Library()
