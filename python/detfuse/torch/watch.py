"""The state that a trace depends on, or might change: attributes, weights, closures and globals."""

import contextlib
import ctypes
import dis
import functools
import random
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from .trees import Untraceable, is_record

MAX_OBJECTS = 500_000
SAMPLED_BYTES = 32
TRUSTED = {*sys.stdlib_module_names, "detfuse", "numpy", "torch"}
_UNSET = object()


def is_trusted(module: str | None) -> bool:
    """Whether this library's own state can be taken to have no bearing on a result."""
    return (module or "").partition(".")[0] in TRUSTED


@functools.lru_cache(4096)
def _globals_of(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _sample(tensor: torch.Tensor) -> memoryview:
    """Some of its bytes, in place. A write through `.data` leaves the version as it was."""
    storage = tensor.untyped_storage()
    size = min(tensor.nbytes, storage.data_ptr() + storage.nbytes() - tensor.data_ptr())
    if not tensor.is_cpu or size <= 0:
        return memoryview(b"")
    memory = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
    memory.owner = storage  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:: size // SAMPLED_BYTES | 1]


class Watch:
    """Remembers what can be reached from some objects. Of `skipped` modules, only the hooks."""

    def __init__(self, roots: Iterable[Any], skipped: Iterable[nn.Module] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self._seen: dict[int, Any] = {id(module): module for module in skipped}
        hooks = [[it._forward_hooks, it._forward_pre_hooks] for it in self._seen.values()]
        # Each live list has its past beside it, so that a check is a few comparisons in C.
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._samples: list[memoryview] = []
        self._bytes: list[bytes] = []
        self._addresses: list[int] = []
        self._versioned: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._names: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self.add([*roots, *hooks])

    def __contains__(self, item: Any) -> bool:
        return id(item) in self._seen

    def modules(self) -> list[nn.Module]:
        return [item for item in self._seen.values() if isinstance(item, nn.Module)]

    def add(self, items: Iterable[Any]) -> None:
        pending = list(items)
        while pending:
            item = pending.pop()
            if item is None or type(item) in (bool, int, float, str) or item in self:
                continue
            if len(self._seen) > MAX_OBJECTS:
                raise Untraceable("it can reach too many objects to watch")
            self._seen[id(item)] = item
            pending.extend(self._remember(item))

    def add_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        for name in _globals_of(code):
            if (id(scope), name) not in self._names:
                self._names[id(scope), name] = scope, scope.get(name, _UNSET)
                self.add([scope.get(name)])

    def _remember(self, item: Any) -> list[Any]:
        """Returns what it leads to."""
        if isinstance(item, torch.Tensor):
            self._remember_tensor(item)
            return []
        if isinstance(item, type):
            if is_trusted(item.__module__):
                return []
            self._classes.append((item, dict(vars(item))))
            data = [it for it in vars(item).values() if not callable(it)]
            return [*item.__bases__, vars(item).get("forward"), *data]
        if isinstance(item, FunctionType):
            if not is_trusted(item.__module__):
                self.add_code(item.__code__, item.__globals__)
                return [item.__closure__, item.__defaults__]
            return []
        if isinstance(item, CellType):
            self._cells.append((item, _content(item)))
            return [_content(item)]
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        inside: list[Any] = []
        if isinstance(item, dict | list | set):
            self._containers.append(item)
            self._copies.append(next(it(item) for it in (dict, list, set) if isinstance(item, it)))
        if isinstance(item, dict | list | tuple):
            inside += item.values() if isinstance(item, dict) else item
        own = hasattr(item, "__dict__") and not is_trusted(type(item).__module__)
        if own or is_record(item) or isinstance(item, nn.Module):
            inside += [vars(item), type(item)]
        return inside

    def _remember_tensor(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
                return
            self.tensors.append(tensor)
            self._addresses.append(tensor.data_ptr())
            self._samples.append(_sample(tensor))
            self._bytes.append(bytes(self._samples[-1]))
            if not tensor.is_inference():
                self._versioned.append(tensor)
                self._versions.append(tensor._version)

    def holds(self) -> bool:
        try:
            return (
                self._containers == self._copies
                and list(map(torch.Tensor.data_ptr, self.tensors)) == self._addresses
                and [tensor._version for tensor in self._versioned] == self._versions
                and self._samples == self._bytes
                and all(vars(kind) == past for kind, past in self._classes)
                and all(_content(cell) is past for cell, past in self._cells)
                and all(
                    scope.get(name, _UNSET) is past
                    for (_, name), (scope, past) in self._names.items()
                )
            )
        except (RuntimeError, ValueError):  # An array was compared with its replacement.
            return False

    def restore(self) -> bool:
        """Undoes all but writes into tensors. Returns whether there was anything to undo."""
        changed = False
        for container, past in zip(self._containers, self._copies, strict=True):
            if _identities(container) != _identities(past):
                changed = True
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(past)
        for cell, past in self._cells:
            if past is not _UNSET and _content(cell) is not past:
                changed, cell.cell_contents = True, past
        for (_, name), (scope, past) in self._names.items():
            if scope.get(name, _UNSET) is not past:
                changed = True
                scope.pop(name) if past is _UNSET else scope.update({name: past})
        for kind, past in self._classes:
            for name in {*vars(kind), *past}:
                if vars(kind).get(name, _UNSET) is not past.get(name, _UNSET):
                    changed = True
                    setattr(kind, name, past[name]) if name in past else delattr(kind, name)
        return changed


def _identities(container: Any) -> Any:
    if isinstance(container, set):
        return set(map(id, container))
    values = container.values() if isinstance(container, dict) else ()
    return list(map(id, (*container, *values)))


class Generators:
    """The global sources of random numbers."""

    def __init__(self) -> None:
        self._states = self._read()

    @staticmethod
    def _read() -> list[Any]:
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *gpus]

    def restore(self) -> bool:
        """Returns whether any was drawn from."""
        python, numpy, cpu, *gpus = self._states
        now = self._read()
        same = now[0] == python and all(
            map(np.array_equal, (*now[1], *now[2:]), (*numpy, cpu, *gpus))
        )
        if not same:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)
            torch.cuda.set_rng_state_all(gpus)
        return not same


@contextlib.contextmanager
def undone(modules: list[nn.Module]) -> Iterator[None]:
    """Whatever these modules do to their own state inside is undone."""
    watch = Watch(modules)
    buffers = [(it, it.clone()) for module in modules for it in module.buffers()]
    try:
        yield
    finally:
        watch.restore()
        for buffer, past in buffers:
            if not torch.equal(buffer, past):
                buffer.data.copy_(past)
