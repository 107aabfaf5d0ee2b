"""The state that a trace depends on, or might change: attributes, closures and globals."""

import contextlib
import dis
import functools
import io
import itertools
import queue
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .trees import Untraceable, is_record
from .weights import Weights

MAX_OBJECTS = 500_000
MAX_ARRAY_BYTES = 1 << 20  # A larger NumPy array is taken to be a fixed table.
CONTAINERS: tuple[Any, ...] = dict, list, set, deque
OPAQUE = Iterator, queue.Queue, random.Random, np.random.Generator, np.random.RandomState
TRUSTED = {*sys.stdlib_module_names, "detfuse", "numpy", "torch"}
_UNSET = object()


def is_trusted(module: str | None) -> bool:
    """Whether this library's own state can be taken to have no bearing on a result."""
    return (module or "").partition(".")[0] in TRUSTED


@functools.lru_cache(4096)
def _globals_of(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}


class _Slot(NamedTuple):
    """An attribute, a global or a closure's variable."""

    owner: Any
    name: str
    past: Any

    def holds(self) -> bool:
        return _read(self.owner, self.name) is self.past

    def restore(self) -> None:
        owner, name, past = self
        if isinstance(owner, dict):
            owner.pop(name) if past is _UNSET else owner.update({name: past})
        else:
            delattr(owner, name) if past is _UNSET else setattr(owner, name, past)


def _read(owner: Any, name: str) -> Any:
    if isinstance(owner, dict | type):
        return (owner if isinstance(owner, dict) else vars(owner)).get(name, _UNSET)
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):
        return _UNSET


class Watch:
    """Remembers what can be reached from some objects. Of `skipped` modules, only the hooks."""

    def __init__(self, roots: Iterable[Any], skipped: Iterable[nn.Module] = ()) -> None:
        self.weights = Weights()
        self._seen: dict[int, Any] = {id(module): module for module in skipped}
        hooks = [[it._forward_hooks, it._forward_pre_hooks] for it in self._seen.values()]
        # The live ones are listed apart from their copies, so that a check is one comparison.
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]] = []
        self._slots: dict[tuple[int, str], _Slot] = {}
        self._before_excuses: list[Any] = []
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
        self.add(self._reach_of(code, scope))

    def _slot(self, owner: Any, name: str) -> Any:
        if (id(owner), name) not in self._slots:
            self._slots[id(owner), name] = _Slot(owner, name, _read(owner, name))
        return self._slots[id(owner), name].past

    def _reach_of(self, code: CodeType, scope: dict[str, Any]) -> list[Any]:
        """Its globals, and the attributes that it may read of those that are Python modules."""
        found = [self._slot(scope, name) for name in _globals_of(code)]
        opened = set()
        for item in found:
            if (
                isinstance(item, ModuleType)
                and not is_trusted(item.__name__)
                and item not in opened
            ):
                opened.add(item)
                found += [self._slot(vars(item), it) for it in code.co_names if it in vars(item)]
        return found

    def _remember(self, item: Any) -> list[Any]:
        """Returns what it leads to."""
        if isinstance(item, torch.Tensor):
            self.weights.add(item)
            return []
        if isinstance(item, np.ndarray) and item.nbytes <= MAX_ARRAY_BYTES:
            self._arrays.append((item, item.copy()))
        if isinstance(item, OPAQUE) and not isinstance(item, io.IOBase):
            raise Untraceable(f"it can reach a {type(item).__name__}, whose state is hidden")
        if isinstance(item, type):
            names = () if is_trusted(item.__module__) else [*vars(item)]
            names = [it for it in names if it == "forward" or not callable(vars(item)[it])]
            return [*item.__bases__, *(self._slot(item, it) for it in names if it[:2] != "__")]
        if isinstance(item, FunctionType) and not is_trusted(item.__module__):
            reach = self._reach_of(item.__code__, item.__globals__)
            return [item.__closure__, item.__defaults__, *reach]
        if isinstance(item, CellType):
            return [self._slot(item, "cell_contents")]
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        inside: list[Any] = []
        if isinstance(item, CONTAINERS):
            self._containers.append(item)
            self._copies.append(_copy(item))
        if isinstance(item, dict | list | tuple | deque):
            inside += item.values() if isinstance(item, dict) else item
        own = not is_trusted(type(item).__module__)
        if own or is_record(item) or isinstance(item, nn.Module):
            inside += [getattr(item, "__dict__", None), type(item)]
        for kind in type(item).__mro__ if own else ():
            slots = [
                name for name, it in vars(kind).items() if isinstance(it, MemberDescriptorType)
            ]
            inside += [self._slot(item, name) for name in slots if "__slots__" in vars(kind)]
        return inside

    def objects_hold(self) -> bool:
        """Whether all but the tensors are as they were."""
        try:
            same = self._containers == self._copies
        except (RuntimeError, ValueError):  # An array was compared with its replacement.
            return False
        same = same and all(array.tobytes() == past.tobytes() for array, past in self._arrays)
        return same and all(map(_Slot.holds, self._slots.values()))

    def holds(self) -> bool:
        return self.objects_hold() and self.weights.hold()

    def excuse(self) -> None:
        """The changes so far count as none, though `restore` will undo them."""
        if not self.objects_hold():
            self._before_excuses.append((self._copies, self._arrays, self._slots))
            self._copies = [*map(_copy, self._containers)]
            self._arrays = [(array, array.copy()) for array, _ in self._arrays]
            self._slots = {k: it._replace(past=_read(*it[:2])) for k, it in self._slots.items()}

    def restore(self) -> bool:
        """Undoes all but writes into tensors. Returns whether there was anything to undo."""
        changed, excused = not self.objects_hold(), bool(self._before_excuses)
        while self._before_excuses:
            copies, arrays, slots = self._before_excuses.pop()
            self._copies[: len(copies)], self._arrays[: len(arrays)] = copies, arrays
            self._slots |= slots
        for container, past in zip(self._containers, self._copies, strict=True):
            if _identities(container) != _identities(past):
                changed = changed or not excused
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(past)
        for array, past in self._arrays:
            if array.tobytes() != past.tobytes():
                array[...] = past
        for slot in itertools.filterfalse(_Slot.holds, self._slots.values()):
            slot.restore()
        return changed


def _copy(container: Any) -> Any:
    return next(kind(container) for kind in CONTAINERS if isinstance(container, kind))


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

    def drawn(self) -> bool:
        python, numpy, *tensors = self._read()
        past = *self._states[1], *self._states[2:]
        return python != self._states[0] or not all(map(np.array_equal, (*numpy, *tensors), past))

    def restore(self) -> None:
        python, numpy, cpu, *gpus = self._states
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)


@contextlib.contextmanager
def undone(modules: list[nn.Module]) -> Iterator[None]:
    """Whatever these modules do to their own state inside is undone."""
    watch = Watch([])
    with contextlib.suppress(Untraceable):
        watch.add(modules)
    buffers = [(it, it.clone()) for module in modules for it in module.buffers()]
    try:
        yield
    finally:
        watch.restore()
        for buffer, past in buffers:
            if not torch.equal(buffer, past):
                buffer.data.copy_(past)
