"""A compiled model."""

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arrays import DTYPES, Library, Spares, library_of
from ._reports import InvalidError


@dataclass(frozen=True)
class Port:
    """An input or output. An extent that only a call can tell is an expression of symbols."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    channels_last: bool  # Whether that layout is the fast one. Any strides work.
    bounded: tuple[int, ...] = ()  # The axes whose extents only the data can tell.

    @staticmethod
    def _parse(name: str, text: str, bounded: Sequence[int]) -> "Port":
        dtype, extents, channels_last = _native.parse_type(text)
        shape = tuple(it if isinstance(it, int) else str(it) for it in extents)
        return Port(name, DTYPES[dtype], shape, channels_last, tuple(bounded))

    @property
    def _order(self) -> list[int]:
        axes = list(range(len(self.shape)))
        return [*axes[:1], *axes[2:], *axes[1:2]] if self.channels_last else axes


class Outputs(tuple[Any, ...]):
    """A tuple that also takes the outputs' names as indices."""

    names: tuple[str, ...]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            if index not in self.names:
                raise KeyError(f"the model has no output {index!r}; it has {', '.join(self.names)}")
            index = self.names.index(index)
        return super().__getitem__(index)


class _Executions:
    """One thread's, by stream. They go with the thread."""

    everyones: "weakref.WeakSet[_Executions]" = weakref.WeakSet()

    def __init__(self) -> None:
        self.by_place: dict[tuple[int | None, int, int, int], _native.Execution] = {}
        self.last: _native.Execution | None = None


class Model:
    """What `compile` returns. Any number of threads may call it at once."""

    def __init__(self, plan: _native.Plan, threads: int = 0, simulated: bool = False) -> None:
        self._plan, self._threads, self._simulated = plan, threads, simulated
        self.inputs = tuple(Port._parse(*port) for port in plan.ports(False))
        self.outputs = tuple(Port._parse(*port) for port in plan.ports(True))
        self._bounded = [i for i, port in enumerate(self.outputs) if port.bounded]
        self._names = tuple(port.name for port in self.outputs)
        self._orders = [port._order for port in self.outputs]
        self._local = threading.local()
        self._spares, self._host = Spares(len(self.outputs)), Library()
        self._host.spares = self._spares

    def __call__(self, /, *tensors: Any, **named: Any) -> Any:
        """Takes the inputs in order or by name. Returns the one output, or `Outputs`."""
        if len(tensors) == 1 and isinstance(tensors[0], Mapping):
            named = {**tensors[0], **named}
            tensors = ()
        names = [port.name for port in self.inputs[: len(tensors)]]
        if twice := named.keys() & names:
            raise InvalidError(f"input {min(twice)!r} was given twice")
        outputs = self.run(dict(zip(names, tensors, strict=False)) | named if named else tensors)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(
        self,
        inputs: Sequence[Any] | Mapping[str, Any],
        out: Sequence[Any] | Mapping[str, Any] | None = None,
        stream: int | None = None,
        wait: bool = True,
    ) -> Outputs:
        """Like a call, but writes into `out` if that is given. `stream` is a `cudaStream_t`.

        On a GPU, a model that has counts or checks indices waits for the run, to learn its true
        shapes or its error. Without `wait` the results keep the shapes of `output_shapes`, and
        `result_shapes` tells the rest.
        """
        self._executions().last = None
        tensors = _in_order(inputs, self.inputs, "input")
        given = None if out is None else _in_order(out, self.outputs, "output")
        library = library_of((tensors or given or [None])[0], stream, self._host)
        outputs = Outputs(self._run(library, tensors, given, wait=wait))
        outputs.names = self._names
        return outputs

    def output_shapes(self, inputs: Sequence[Any] | Mapping[str, Any]) -> list[tuple[int, ...]]:
        """The shapes that `out` must have. A bounded extent is the most that it can be."""
        tensors = _in_order(inputs, self.inputs, "input")
        sources = library_of(next(iter(tensors), None), None).view(tensors, writable=False)
        return [tuple(shape) for shape in self._plan.output_shapes(sources)]

    def result_shapes(self) -> list[tuple[int, ...]]:
        """The true shapes of this thread's last call. It raises an error that the GPU found."""
        last = self._executions().last
        if last is None:
            raise InvalidError("this thread has not called the model, or its last call was refused")
        return [tuple(shape) for shape in last.result_shapes()]

    def explain(self) -> str:
        """The kernels, their guards, and why a rule did not apply."""
        return self._plan.explain()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an artifact, which `compile` and the runtime library load."""
        self._plan.save(os.fsencode(path))

    def invalid_boxes(self) -> int:
        """How many boxes of this thread's last call were not finite or named no image."""
        last = self._executions().last
        return last.invalid_boxes() if last else 0

    def __repr__(self) -> str:
        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{it.name}: {it.dtype}{list(it.shape)}" for it in ports)

        return f"<detfuse.Model ({listed(self.inputs)}) -> ({listed(self.outputs)})>"

    def _run(
        self,
        library: Library,
        inputs: Sequence[Any],
        outputs: list[Any] | None = None,
        orders: Sequence[Sequence[int]] = (),
        wait: bool = True,
    ) -> list[Any]:
        """New outputs have their ports' layouts, unless `orders` has others."""
        sources = library.view(inputs, writable=False)
        own = outputs is None
        if outputs is None:
            shapes = self._plan.output_shapes(sources)
            orders = orders or self._orders
            outputs = [
                library.empty(shape, port.dtype, order)
                for shape, port, order in zip(shapes, self.outputs, orders, strict=True)
            ]
            self._spares.blocks.clear()  # Those that this call did not want.
        execution = self._execution(library)
        if library.gives_workspace:
            workspace = library.empty([self._plan.workspace_size(sources)], "uint8", [0])
            execution.set_workspace(workspace.data_ptr(), workspace.numel())
        elif library.gpu is not None:
            execution.set_workspace(0, 0)
        execution.run(sources, library.view(outputs, writable=True))
        if wait and (self._bounded or library.gpu is not None):
            shapes = execution.result_shapes()
            for i in self._bounded:
                outputs[i] = library.trim(outputs[i], shapes[i], own)
        return outputs

    def _executions(self) -> _Executions:
        try:
            executions: _Executions = self._local.executions
        except AttributeError:
            executions = self._local.executions = _Executions()
            _Executions.everyones.add(executions)
        return executions

    def _execution(self, library: Library) -> _native.Execution:
        executions = self._executions()
        place = library.gpu, library.stream, self._threads or library.threads, library.openmp
        execution = executions.by_place.get(place)
        if execution is None:
            execution = _native.Execution(self._plan, *place, self._simulated)
            executions.by_place[place] = execution
        executions.last = execution
        return execution


def _in_order(
    tensors: Sequence[Any] | Mapping[str, Any], ports: Sequence[Port], role: str
) -> list[Any]:
    if type(tensors) is dict and len(tensors) == len(ports):
        found = [tensors[port.name] for port in ports if port.name in tensors]
        if len(found) == len(ports):
            return found
    if isinstance(tensors, list | tuple):
        return list(tensors)
    if not isinstance(tensors, Mapping):
        raise TypeError(f"the {role}s must be a list, a tuple or a dict")
    names = [port.name for port in ports]
    if unknown := tensors.keys() - names:
        raise InvalidError(f"the model has no {role} {unknown.pop()!r}; it has {names}")
    if missing := [name for name in names if name not in tensors]:
        raise InvalidError(f"{role} {missing[0]!r} was not given")
    return [tensors[name] for name in names]


def _abandon_executions() -> None:
    """A forked child has none of their threads, so it can neither use nor release them."""
    for executions in _held_for_fork:
        for execution in executions.by_place.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(execution))
        executions.by_place.clear()
    _held_for_fork.clear()


_held_for_fork: list[_Executions] = []
os.register_at_fork(
    before=lambda: _held_for_fork.extend(_Executions.everyones),
    after_in_parent=_held_for_fork.clear,
    after_in_child=_abandon_executions,
)
