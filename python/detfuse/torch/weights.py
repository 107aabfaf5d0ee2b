"""Notices that tensors were written. No one sign shows every kind of write."""

import ctypes
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

SAMPLED_BYTES = 32


def _sample(tensor: torch.Tensor) -> memoryview:
    """Some of its bytes, in place. A write through `.data` leaves the version as it was."""
    storage = tensor.untyped_storage()
    size = min(tensor.nbytes, storage.data_ptr() + storage.nbytes() - tensor.data_ptr())
    if not tensor.is_cpu or size <= 0:
        return memoryview(b"")
    memory = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
    memory.owner = storage  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:: size // SAMPLED_BYTES | 1]


class Weights:
    everyones: "weakref.WeakSet[Weights]" = weakref.WeakSet()

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.stepped = False
        self._addresses: list[int] = []
        self._samples: list[memoryview] = []
        self._bytes: list[bytes] = []
        self._versioned: list[torch.Tensor] = []
        self._versions: list[int] = []
        # Those of inference mode have no version. On a GPU they cost a wait in each call.
        self._measured: list[torch.Tensor] = []
        self._norms: list[float] = []
        Weights.everyones.add(self)

    def add(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
                return
            self.tensors.append(tensor)
            self._addresses.append(tensor.data_ptr())
            self._samples.append(_sample(tensor))
            self._bytes.append(bytes(self._samples[-1]))
            if not tensor.is_inference():
                self._versioned.append(tensor)
                self._versions.append(tensor._version)
            elif tensor.is_floating_point() and tensor.numel() and not self._bytes[-1]:
                self._measured.append(tensor)
                self._norms += _norms([tensor])

    def hold(self) -> bool:
        return (
            not self.stepped
            and list(map(torch.Tensor.data_ptr, self.tensors)) == self._addresses
            and [tensor._version for tensor in self._versioned] == self._versions
            and self._samples == self._bytes
            and (not self._measured or _norms(self._measured) == self._norms)
        )


def _norms(tensors: list[torch.Tensor]) -> list[float]:
    return torch.stack(torch._foreach_norm(tensors, 1, torch.float64)).tolist()


def _after_step(optimizer: torch.optim.Optimizer, *rest: Any) -> None:
    """A fused optimizer leaves the versions as they were."""
    if Weights.everyones:
        groups = (group for group in optimizer.param_groups if group.get("fused"))
        stepped = {id(tensor) for group in groups for tensor in group["params"]}
        for weights in list(Weights.everyones) if stepped else ():
            weights.stepped |= not stepped.isdisjoint(map(id, weights.tensors))


register_optimizer_step_post_hook(_after_step)
