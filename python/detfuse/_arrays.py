"""What a call needs of its tensors' library: a view of them, memory, a stream and threads."""

import collections
import contextlib
import ctypes
import functools
import importlib
import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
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
DLPACK_VERSION = (1, 0)
LEAST_IN_HUGE_PAGES = 32 << 20  # malloc maps such a block afresh, and keeps none of it afterwards.
LEAST_SPARED, CACHE_LINE = 1 << 20, 64
ITEM_SIZES = {name: np.dtype(name).itemsize for name in DTYPES.values() if name != "bfloat16"}
_libc = ctypes.CDLL(None)


class Spares:
    """The memory of a model's large NumPy results that their user has dropped. It serves the next
    call, since new pages, which the system must clear, can cost a fifth of a run."""

    def __init__(self, most: int) -> None:
        self.blocks: collections.deque[Any] = collections.deque(maxlen=most)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        size = math.prod(shape) * ITEM_SIZES[dtype]
        if size < LEAST_SPARED:
            return np.empty(shape, dtype)
        block = self._take(size + CACHE_LINE)
        start = -block.ctypes.data % CACHE_LINE
        # Every view of this one keeps it alive, since its own base is no array.
        lent = np.frombuffer(block.data[start : start + size], dtype)
        weakref.finalize(lent, self.blocks.append, block).atexit = False  # type: ignore[misc]
        return lent.reshape(shape)

    def _take(self, size: int) -> Any:
        """Each step is atomic, since any thread may take a block or give one back."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self.blocks)):
                if (block := self.blocks.popleft()).size == size:
                    return block
                self.blocks.append(block)
        return np.empty(size, np.uint8)


class Library:
    """Any library's tensors on the host. Results are NumPy arrays."""

    gpu: int | None = None
    stream = 0
    threads = 0
    openmp = 0
    gives_workspace = False  # Whether the workspace should come from `empty`.
    spares: Spares | None = None

    def view(self, tensors: Sequence[Any], writable: bool) -> _native.Arrays:
        """A call's inputs or outputs, which may be of several libraries."""
        role, use = ("output", "written") if writable else ("input", "read")
        exported: list[object] = []
        try:
            for tensor in tensors:
                exported.append(self.export(tensor, writable))
        except BufferError as error:
            raise TypeError(f"{role} {len(exported)} cannot be {use} in place: {error}") from error
        try:
            return _native.Arrays(exported, writable)
        except TypeError as error:
            for index, array in enumerate(exported):
                if isinstance(array, np.ndarray) and not _is_supported(array.dtype):
                    raise TypeError(
                        f"{role} {index} is not a tensor of the model's type in the machine's byte "
                        f"order, but an array of {array.dtype}; convert it with `astype`"
                    ) from error
            raise

    def export(self, tensor: Any, writable: bool = False) -> object:
        """What `_native.Arrays` takes. If `writable`, it is the tensor's own memory."""
        if type(tensor) is np.ndarray:
            return tensor
        torch = sys.modules.get("torch")
        if torch and isinstance(tensor, torch.Tensor):
            return self._export_torch(torch, tensor, writable)
        if not hasattr(tensor, "__dlpack__"):
            array = np.asarray(tensor)
            # A copy would be made anew. NumPy 1 has no other way to forbid one.
            if writable and array.size and not np.may_share_memory(array, np.asarray(tensor)):
                raise BufferError(f"NumPy copies a {type(tensor).__name__}")
            return array
        if self.gpu is not None and _is_on_gpu(tensor):
            return _capsule(tensor, writable, stream=self.stream or LEGACY_STREAM)
        return _capsule(tensor, writable) if writable else tensor

    def _export_torch(self, torch: Any, tensor: Any, writable: bool) -> object:
        on_gpu = self.gpu is not None and tensor.is_cuda
        if tensor.is_neg() or tensor.is_conj():  # DLPack has neither bit.
            if writable:
                raise BufferError("it has PyTorch's negative or conjugate bit set")
            with self._as_torchs_stream(torch, tensor) if on_gpu else contextlib.nullcontext():
                tensor = tensor.resolve_conj().resolve_neg()
        elif on_gpu and not isinstance(self, Torch):
            return _capsule(tensor.detach(), writable, stream=self.stream or LEGACY_STREAM)
        return torch.utils.dlpack.to_dlpack(tensor)

    def _as_torchs_stream(self, torch: Any, tensor: Any) -> Any:
        """A copy that is made on the call's stream may be freed while the call is queued."""
        cuda, device = torch.cuda, tensor.device
        default = self.stream in (0, LEGACY_STREAM)
        ours = cuda.default_stream(device) if default else cuda.ExternalStream(self.stream, device)
        if ours.cuda_stream != cuda.current_stream(device).cuda_stream:
            ours.wait_stream(cuda.current_stream(device))
        return cuda.stream(ours)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int]) -> Any:
        """`order` lists the axes from the outermost in memory."""
        if dtype == "bfloat16":
            raise InvalidError("NumPy has no bfloat16; pass torch tensors, or `out` to `run`")
        empty = self.spares.empty if self.spares else np.empty
        if list(order) == sorted(order):
            return empty(shape, dtype)
        return empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))

    def trim(self, tensor: Any, shape: Sequence[int], own: bool) -> Any:
        """Its leading corner. On the host, that of our `own` tensor is copied if it is small, which
        lets the rest go, or if it has gaps."""
        if not hasattr(tensor, "__getitem__"):
            if self.gpu is not None and _is_on_gpu(tensor):
                raise TypeError(
                    f"a {type(tensor).__name__} cannot be sliced to its true shape; "
                    "give `run` wait=False, and read `result_shapes`"
                )
            tensor = np.from_dlpack(tensor) if hasattr(tensor, "__dlpack__") else np.asarray(tensor)
        elif isinstance(tensor, memoryview):
            tensor = np.asarray(tensor)
        corner = tensor[tuple(map(slice, shape))]
        if not own or self.gpu is not None:
            return corner
        dense = tuple(shape[1:]) == tensor.shape[1:]
        if dense and 2 * math.prod(shape) >= math.prod(tensor.shape):
            return corner
        return corner.copy("K") if isinstance(corner, np.ndarray) else corner.clone()


class OnGpu(Library):
    """Such as CuPy. Results come from the library's own `empty`."""

    def __init__(self, sample: Any, stream: int | None) -> None:
        self.module = importlib.import_module(type(sample).__module__.partition(".")[0])
        self.device: Any = getattr(sample, "device", None)
        self.gpu, self.stream = sample.__dlpack_device__()[1], stream or 0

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
            # Its allocator orders memory by that stream.
            self.gives_workspace = self.stream == current
        elif device.type == "cpu":
            self.threads, self.openmp = self.torch.get_num_threads(), _openmp()
        else:
            raise InvalidError(f"tensors on {device} are not supported")

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int]) -> Any:
        element = getattr(self.torch, dtype)
        tensor = self.torch.empty_permuted(shape, order, dtype=element, device=self.device)
        if self.gpu is None and tensor.nbytes >= LEAST_IN_HUGE_PAGES:
            _ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor


def _ask_for_huge_pages(address: int, size: int) -> None:
    """The first touch of small pages can cost a sixth of a conv's time."""
    skipped = -address % mmap.PAGESIZE
    _libc.madvise(
        ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE
    )


@functools.cache
def _openmp() -> int:
    """Two pools on the same cores would spin against each other."""
    parallel = getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(parallel or 0, ctypes.c_void_p).value or 0


def _capsule(tensor: Any, writable: bool, **options: int) -> object:
    """A producer that predates a keyword raises TypeError, and is asked again without it."""
    if writable:
        with contextlib.suppress(TypeError):
            return tensor.__dlpack__(**options, max_version=DLPACK_VERSION, copy=False)
    with contextlib.suppress(TypeError):
        return tensor.__dlpack__(**options, max_version=DLPACK_VERSION)
    return tensor.__dlpack__(**options)


def _is_supported(dtype: "np.dtype[Any]") -> bool:
    return dtype.isnative and dtype.kind != "V" and dtype.name in DTYPES.values()


def _is_on_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in CUDA_DEVICES


def library_of(sample: Any, stream: int | None, host: Library | None = None) -> Library:
    if type(sample) is np.ndarray:
        return host or Library()
    torch = sys.modules.get("torch")
    if torch and isinstance(sample, torch.Tensor):
        return Torch(sample.device, stream)
    return OnGpu(sample, stream) if _is_on_gpu(sample) else host or Library()
