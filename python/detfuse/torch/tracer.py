"""Runs a function once, on copies of its arguments, and records what it does with them.

The run is real, so any Python may happen in it. A trace stands for the function only if nothing but
tensor ops and sizes mattered, and whatever else is seen ends the trace with a reason.
"""

import builtins
import contextlib
import math
import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .aliases import Alias, Memory
from .foreign import foreign_name, observed
from .maps import METADATA, SIZES
from .nodes import Kind, Meta, Node, Trace, Value, name_of, usually_fixed
from .numerics import Numerics
from .sizes import is_size, make_size
from .trees import Untraceable, flatten, flatten_results, unflatten
from .watch import Watch, is_trusted

# The number of elements that these give depends on the values that they take.
SELECTING = {
    *("argwhere", "masked_select", "nms", "nonzero", "repeat_interleave"),
    *("unique", "unique_consecutive"),
}
READS_LAYOUT = {"as_strided", "as_strided_", "data_ptr", "stride", "resize_", "set_", "data="}
PLAIN = torch.Tensor, torch.nn.Parameter
_current = threading.local()


def active_tracer() -> "Tracer | None":
    return getattr(_current, "tracer", None)


def is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor)


def is_traced(item: Any) -> bool:
    return is_size(item) or is_tensor(item)


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_trusted(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "?"


def _refuse(reason: str) -> Untraceable:
    return Untraceable(f"{reason} ({_users_line()})")


class Tracer(TorchFunctionMode):
    """`on_op` sees the nodes so far and the name of each op, before it runs. `numerics` reads the
    settings that must stay as they are."""

    def __init__(
        self,
        watch: Watch,
        source: str,
        on_op: Callable[[list[Node], str], None],
        numerics: Callable[[], Numerics],
    ) -> None:
        super().__init__()
        self.watch, self.source, self._on_op = watch, source, on_op
        self._numerics, self._first_numerics = numerics, numerics()
        self.nodes: list[Node] = []
        self.paused = True
        self.settled = False  # Whether nothing of this run's is left to undo.
        # Each tensor's value, or None if it follows from the state alone, and its version then.
        self._known = WeakIdKeyDictionary()
        self._aliases = WeakIdKeyDictionary()
        # Each tensor of the state, its copy, and the copy's first version.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._overwritten: list[torch.UntypedStorage] = []  # Constants that are so no longer.

    def run(
        self, function: Callable[..., Any], structure: Any, arguments: list[Any]
    ) -> tuple[Trace, list[Any]]:
        """Returns the trace and its outputs. It may change `arguments`."""
        inputs = [self._add_input(item) for item in arguments]
        given = [
            item if value.is_tensor else make_size(self, value)
            for item, value in zip(arguments, inputs, strict=True)
        ]
        args, kwargs = unflatten(structure, iter(given))
        with self._recording():
            result = function(*args, **kwargs)
        if self.watch.restore():
            raise Untraceable("it changes its own state")
        self.settled = True
        after: list[Any] = []
        if flatten((args, kwargs), is_traced, after) != structure or any(
            map(operator.is_not, after, given)
        ):
            raise Untraceable("it changes the lists or objects that it is given")
        for original, copy, version in self._copies.values():
            if copy._version != version or not bool(((copy == original) | (copy != copy)).all()):
                raise Untraceable("it changes its own tensors")
        leaves: list[Any] = []
        structure = flatten(result, is_traced, leaves)
        outputs = [self._value(leaf) for leaf in leaves]
        last = {i: self._value(item) for i, item in enumerate(given)}
        written = {i: value for i, value in last.items() if value.node.kind is not Kind.INPUT}
        # The caller may write into one of these and read another.
        tensors = {id(it): it for it in (*given, *leaves) if is_tensor(it)}.values()
        users = Counter(it.untyped_storage()._cdata for it in tensors)
        shared = [self._value(it) for it in tensors if users[it.untyped_storage()._cdata] > 1]
        trace = Trace(self.nodes, inputs, outputs, structure, written, shared)
        return trace, [*map(self._real, leaves)]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """`len` would make a plain number of a size, so it is replaced for the while."""
        plain_len = builtins.len

        def traced_len(item: Any) -> Any:
            sized = active_tracer() is self and not self.paused and hasattr(type(item), "__len__")
            return type(item).__len__(item) if sized else plain_len(item)

        _current.tracer, builtins.len = self, traced_len
        try:
            with self, observed(self._observe):
                self.paused = False
                try:
                    yield
                finally:
                    self.paused = True
        finally:
            _current.tracer, builtins.len = None, plain_len

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        was, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = was

    def _observe(self, frame: FrameType, event: str, callee: Any) -> None:
        if self.paused:
            return
        if name := foreign_name(frame, event, callee):
            raise _refuse(f"it calls {name}, which cannot be traced")
        if is_trusted(frame.f_globals.get("__name__")):
            return
        if event == "call":
            with self._pause():
                self.watch.add_code(frame.f_code, frame.f_globals)
        elif event == "c_call" and (callee in (print, open) or callee.__module__ == "time"):
            raise _refuse(f"it calls {callee.__name__}, which a trace would not repeat")

    # Values

    def _add(self, node: Node) -> Value:
        self.nodes.append(node)
        return node.results[0]

    def _add_input(self, item: Any) -> Value:
        value = self._add(
            Node.call(Kind.INPUT, None, (), Meta.of(item) if is_tensor(item) else item)
        )
        if value.is_tensor:
            self._bind(item, value)
        return value

    def _bind(self, tensor: torch.Tensor, value: Value, alias: Alias | None = None) -> None:
        self._known[tensor] = value, tensor._version
        self._aliases[tensor] = alias or Alias(Memory(value, tensor._version))

    def _is_constant(self, item: Any) -> bool:
        if is_size(item):
            return False
        if type(item) not in PLAIN or item.layout != torch.strided or item.is_quantized:
            raise _refuse("it uses a sparse, quantised or subclassed tensor")
        if item not in self._known:
            if item not in self.watch:
                raise _refuse("it uses a tensor from code that cannot be traced")
            return True
        value, version = self._known[item]
        constant = value is None or value.node.kind is Kind.CONSTANT
        if constant:
            lost = any(item.untyped_storage() is it for it in self._overwritten)
        else:
            alias = self._aliases[item]
            lost = alias.memory.version != item._version
            if not lost and version != item._version:
                self._bind(item, alias.read(self.nodes), alias)
        if lost:
            raise _refuse("it changes a tensor through a view that cannot be followed")
        return constant

    def _value(self, item: Any) -> Value:
        if is_size(item):
            return item.value
        constant = self._is_constant(item)
        value, version = self._known.get(item, (None, 0))
        if constant and (value is None or (item not in self.watch and version != item._version)):
            kept = item if item in self.watch else item.clone()
            value = self._add(Node.call(Kind.CONSTANT, kept, (), Meta.of(item)))
            self._known[item] = value, 0 if item in self.watch else item._version
        return value

    def _real(self, item: Any) -> Any:
        """What an op is run on. It gets a copy of a tensor of the state, in case it writes."""
        if is_size(item):
            return item.value.example
        if item not in self.watch:
            return item
        if id(item) not in self._copies:
            copy = item.clone()
            self._copies[id(item)] = item, copy, copy._version
        return self._copies[id(item)][1]

    # Sizes

    def _number(self, kind: Kind, func: Callable[..., Any], operands: Sequence[Any]) -> Node:
        example = func(*(it.value.example if is_size(it) else it for it in operands))
        node = Node.call(kind, func, [it.value if is_size(it) else it for it in operands], example)
        node.results[0].data_dependent = any(it.data_dependent for it in node.operands)
        return node

    def compute(self, func: Callable[..., Any], *operands: Any) -> Any:
        with self._pause():
            return make_size(self, self._add(self._number(Kind.NUMBER, func, operands)))

    def decide(self, func: Callable[..., Any], *operands: Any) -> Any:
        with self._pause():
            node = self._number(Kind.GUARD, func, operands)
            if node.results[0].data_dependent:
                raise _refuse("it branches on how many elements were selected")
            node.expected, node.source = self._add(node).example, _users_line()
            return node.expected

    def _measure(self, name: str, tensor: torch.Tensor, dim: int | None = None) -> Any:
        value = self._value(tensor)

        def size(axis: int) -> Any:
            node = Node.call(Kind.SIZE, torch.Tensor.size, (value, axis), tensor.size(axis))
            counted = axis == 0 or tensor.dim() != 4 and axis not in usually_fixed(tensor.dim())
            node.results[0].data_dependent = value.data_dependent and counted
            return make_size(self, self._add(node))

        if dim is not None or name == "Tensor.__len__":
            return size(range(tensor.dim())[dim or 0])
        shape = [size(axis) for axis in range(tensor.dim())]
        return torch.Size(shape) if name in ("Tensor.shape", "Tensor.size") else math.prod(shape)

    # Ops

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        with self._pause():
            name = name_of(func)
            if name in METADATA or name in ("Tensor.is_contiguous", "torch._set_grad_enabled"):
                return func(*args, **kwargs)
            if name in SIZES:
                constant = self._is_constant(args[0])
                return func(*args, **kwargs) if constant else self._measure(name, *args, **kwargs)
            if name == "torch.fused_moving_avg_obs_fake_quant":
                func, args, kwargs = _without_observer(*args, **kwargs)
            elif name == "Tensor.data":  # Unlike this, it would hide writes.
                func = torch.Tensor.detach
            elif name.rpartition(".")[2] in READS_LAYOUT:
                raise _refuse(f"it uses {name}, which depends on a tensor's layout")
            self._on_op(self.nodes, name)
            return self._record(Kind.OP, func, tuple(args), kwargs)

    def call_module(
        self, path: str, excluded: bool, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if self.paused:
            return forward(*args, **kwargs)
        outer, self.source = self.source, path
        try:
            if not excluded:
                return forward(*args, **kwargs)
            with self._pause():
                return self._record(Kind.EXCLUDED, forward, args, kwargs)
        finally:
            self.source = outer

    def _record(self, kind: Kind, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Other threads get to run during ops. What they change must not be undone."""
        if not self.watch.objects_hold():
            raise _refuse("it changes its own state")
        try:
            return self._run_op(kind, func, args, kwargs)
        finally:
            if kind is Kind.EXCLUDED:
                self.watch.excuse()
            elif not self.watch.objects_hold():
                self.settled = True
                raise Untraceable("another thread changes state that it can reach")

    def _run_op(self, kind: Kind, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._numerics() != self._first_numerics:
            raise _refuse("it turns autocast or tf32 on or off")
        if any(isinstance(it, torch.Generator) for it in (*args, *kwargs.values())):
            raise _refuse("it draws random numbers")
        leaves: list[Any] = []
        node = Node(kind, func, flatten((args, kwargs), is_traced, leaves), source=self.source)
        constant = all([*map(self._is_constant, leaves)]) and kind is Kind.OP
        node.operands = [] if constant else [self._value(leaf) for leaf in leaves]
        real = [self._real(leaf) for leaf in leaves]
        versions = {i: it._version for i, it in enumerate(real) if is_tensor(it)}
        args, kwargs = unflatten(node.structure, iter(real))
        given = flatten((args, kwargs), is_tensor, [])
        try:
            result = func(*args, **kwargs)
        except Exception as error:  # Code that catches it would be branching on a size.
            raise _refuse(f"tracing it raised {error!r}") from error
        if flatten((args, kwargs), is_tensor, []) != given:
            raise _refuse(f"{self.source}, which is excluded, changes the lists that it is given")

        returned: list[Any] = []
        node.expected = flatten_results(result, returned)
        changed = {id(real[i]): i for i, version in versions.items() if real[i]._version != version}
        if changed and kind is Kind.OP and name_of(func).endswith("_"):
            changed = {id(real[0]): 0}  # Another operand may be a view of it.
        node.mutated = list(changed.values())
        if not constant and (len(changed) > 1 or not all(map(is_tensor, returned))):
            what = name_of(func) if kind is Kind.OP else f"the result of {self.source}"
            raise _refuse(f"it reads a tensor's values, through {what}")
        # An op may return its operand for these sizes and not for others.
        operands = {id(it) for it in real} - changed.keys()
        returned = [it.detach() if is_tensor(it) and id(it) in operands else it for it in returned]
        results = [*filter(is_tensor, returned), *(real[i] for i in node.mutated)]
        if constant:
            self._known.update((tensor, (None, 0)) for tensor in results)
            return unflatten(node.expected, iter(returned))

        selects = _selects(node, args, kwargs)
        for i in node.mutated:
            selects = node.operands[i].data_dependent
            if node.operands[i].node.kind is Kind.CONSTANT:
                self._overwritten.append(real[i].untyped_storage())
        first = self._aliases.get(real[0]) if real and is_tensor(real[0]) else None
        self.nodes.append(node)
        for index, tensor in enumerate(results):
            if tensor in self.watch or tensor.is_inference():
                raise _refuse(f"{self.source} returns a tensor that cannot be followed")
            node.results.append(value := Value(node, Meta.of(tensor), selects))
            alias = self._aliases.get(tensor)
            if alias and alias.memory.version != tensor._version:
                alias.write(value, tensor._version, self.nodes)
            elif first and tensor.untyped_storage() is real[0].untyped_storage():
                alias = alias or first.through(node, index)
                node.views = not node.mutated
            self._bind(tensor, value, alias)
        return unflatten(node.expected, iter(returned))


def _selects(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    verb = node.verb
    by_mask = verb == "__getitem__" and any(
        it.is_tensor and it.example.dtype == torch.bool for it in node.operands[1:]
    )
    lists = verb == "where" and len(args) + len(kwargs) == 1
    counts = verb in SELECTING and (verb != "repeat_interleave" or len(node.operands) > 1)
    return by_mask or lists or counts or any(it.data_dependent for it in node.operands)


def _without_observer(
    x: torch.Tensor,
    observer_on: torch.Tensor,
    quantiser_on: torch.Tensor,
    least: torch.Tensor,
    most: torch.Tensor,
    scale: torch.Tensor,
    zero: torch.Tensor,
    averaging: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
    """The fused op writes its operands even when it observes nothing."""
    if observer_on:
        raise _refuse("its quantiser's observer is on")
    if not quantiser_on:
        return torch.clone, (x,), {}
    if per_channel:
        return torch.fake_quantize_per_channel_affine, (x, scale, zero, axis, low, high), {}
    return torch.fake_quantize_per_tensor_affine, (x, scale, zero, low, high), {}
