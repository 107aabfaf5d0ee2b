"""Runs a function in a sandbox, on copies of its arguments, and records what it does with them.

A trace stands for the function only if nothing but tensor ops, sizes and guarded state mattered.
Whatever else is met ends the trace with a reason, before it has any effect.
"""

import contextlib
import functools
import math
import operator
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._reports import log
from . import caches, finite, purity
from .aliases import MAY_COPY, Alias, Memory
from .caches import Run
from .calls import Call, CompileUnit
from .gate import routed
from .guards import Guards
from .nodes import Kind, Meta, Node, Trace, Value, name_of, usually_fixed
from .probe import Probe
from .sandbox import users_line, users_site
from .sizes import is_size, make_size
from .stand_ins import StandIns
from .trees import Fixed, Objects, Untraceable, flatten, flatten_results, translate, unflatten

# What follows from a tensor's type, device and rank, which every call of a trace shares.
METADATA = {
    f"Tensor.{name}"
    for name in """device dim dtype element_size get_device is_complex is_cpu is_cuda
    is_floating_point is_meta is_mkldnn is_mps is_nested is_quantized is_sparse is_xpu itemsize
    layout ndim ndimension __hash__""".split()
} | {
    f"torch.{name}"
    for name in "can_cast device is_complex is_floating_point promote_types result_type".split()
}
SIZES = {f"Tensor.{name}" for name in ("shape", "size", "numel", "nelement", "__len__")}
SIZES.add("torch.numel")
# The number of elements that these give depends on the values that they take.
SELECTING = {
    *("argwhere", "masked_select", "nms", "nonzero", "repeat_interleave"),
    *("batched_nms", "unique", "unique_consecutive"),
}
READS_LAYOUT = {
    *("as_strided", "as_strided_", "data_ptr", "is_contiguous", "resize_", "resize_as_", "set_"),
    *("storage", "storage_offset", "stride", "untyped_storage"),
}
# These change or read a tensor's part in autograd, or its memory, which a copy does not share.
ADMINISTERS = {"_base", "backward", "detach_", "grad", "requires_grad_", "share_memory_"}
# If one of these returns its operand, it does so at every size.
CONVERTS = {"bfloat16", "cpu", "cuda", "dropout", "float", "half", "long", "to", "type", "type_as"}
RESHAPES_IN_PLACE = {"squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
# The ops that may give something other than tensors, for tensors that follow from the state alone.
READS_VALUES = {
    *("__array__", "__bool__", "__contains__", "__float__", "__format__", "__index__", "__int__"),
    *("allclose", "equal", "is_nonzero", "item", "numpy", "tolist"),
}


def is_tensor(item: Any) -> bool:
    return issubclass(type(item), torch.Tensor)


def is_traced(item: Any) -> bool:
    return is_size(item) or is_tensor(item)


class Tracer(TorchFunctionMode):
    """Make it in the caller's own modes. `on_op` sees the nodes so far and the name of each op,
    before it runs. `tests` are guards of an earlier trace that may test the key of a cache."""

    def __init__(
        self,
        unit: CompileUnit,
        guards: Guards,
        on_op: Callable[[list[Node], str], None],
        tests: Sequence[Node] = (),
    ) -> None:
        super().__init__()
        self._unit, self._guards, self._on_op = unit, guards, on_op
        self._stand_ins = StandIns(guards, self, unit.selects)
        self._sandbox = self._stand_ins.sandbox
        self._refuse = self._sandbox.refuse
        self._source, self.excluded, self._paused = unit.path, False, True
        self._probe = Probe(self._sandbox, tests)
        # Each tensor's value, or None if it follows from the state alone, and its version then.
        self._known = WeakIdKeyDictionary()
        self._aliases = WeakIdKeyDictionary()
        self._storages = weakref.WeakSet[torch.UntypedStorage]()  # Those of tensors that vary.
        self._overwritten: list[torch.UntypedStorage] = []  # Constants that are so no longer.

    @property
    def nodes(self) -> list[Node]:
        return self._probe.run.nodes

    def run(self, call: Call, arguments: list[Any]) -> tuple[Trace, list[Any]]:
        """Returns the trace and its outputs. It may change `arguments`, which are the call's."""
        self._argument_ids = {*map(id, arguments)}
        inputs = [self._add_input(item) for item in arguments]
        given = [
            item if value.is_tensor else make_size(self, value)
            for item, value in zip(arguments, inputs, strict=True)
        ]

        def again(failing: set[Any] | None) -> Run:
            self._probe.start(failing)
            return self._run_once(call, given)[0]

        with torch.inference_mode(False), torch.no_grad(), self._sandbox:
            first, leaves = self._run_once(call, given)
            last = {i: self._value(item) for i, item in enumerate(given)}
            written = {i: value for i, value in last.items() if value.node.kind is not Kind.INPUT}
            trace = Trace(
                first.nodes, inputs, first.outputs, first.structure, written, first.warnings
            )
            if written and (first.stored or first.warnings):  # Either would come after the write.
                raise Untraceable("it has other effects besides writing into its arguments")
            if first.stored or self._probe.expects_cache:
                caches.trace_with_caches(first, again, trace)
                self._probe.release()
            with routed(None):
                for compare in self._sandbox.comparisons:
                    compare()
        if effect := self._stand_ins.hooks.effect:
            trace.nodes.append(Node(Kind.STATE, lambda: ([], effect)))
        return trace, [*map(_real, leaves)]

    def _run_once(self, call: Call, given: list[Any]) -> tuple[Run, list[Any]]:
        run, sandbox = self._probe.run, self._sandbox
        self._stand_ins.warnings = run.warnings
        try:
            run.structure, leaves = self._call(call, given)
            sandbox.check()
        except Exception as error:  # Code that catches it would be branching on a size.
            raise sandbox.refusal or _failure(error) from error
        if self._stand_ins.changed_settings():
            raise Untraceable("it changes PyTorch's settings")
        if not self._guards.objects.keys().isdisjoint(call.identities()):
            raise Untraceable("an argument is also part of its state")
        run.outputs = [self._output(leaf) for leaf in leaves]
        self._probe.finish(self._output)
        return run, leaves

    def _call(self, call: Call, given: list[Any]) -> tuple[Any, list[Any]]:
        """Returns the structure of the function's result, and its leaves."""
        sandbox = self._sandbox
        args, kwargs = unflatten(translate(call.structure, sandbox.shadow), iter(given))

        def take_apart() -> tuple[Any, list[Any], Objects]:
            leaves, objects = list[Any](), Objects()
            structure = flatten((args, kwargs), self._is_new, leaves, objects)
            return structure, [*map(id, leaves + objects.items)], objects

        before, function = take_apart(), sandbox.shadow(self._unit.function)
        if call.nncf_mode:
            function = functools.partial(
                self._stand_ins.hooks.run_module, call.nncf_mode, self._unit.function
            )
        with self:
            self._modes, self._paused = torch._C._len_torch_function_stack(), False
            try:
                result = function(*args, **kwargs)
            finally:
                self._paused = True
        *after, objects = take_apart()
        if after != [*before[:2]]:
            raise Untraceable("it changes the lists or objects that it is given")
        leaves: list[Any] = []
        objects.structures |= {id(it): Fixed(it) for it in sandbox.shadows.values()}
        structure = translate(flatten(result, self._is_new, leaves, objects), sandbox.original)
        if any(vars(it) for it in (*given, *leaves) if is_tensor(it)):
            raise Untraceable("it gives a tensor an attribute")
        return structure, leaves

    def _is_state(self, item: Any) -> bool:
        return id(item) in self._sandbox.originals

    def _is_new(self, item: Any) -> bool:
        return is_traced(item) and not self._is_state(item)

    def _output(self, item: Any) -> Value:
        value = self._value(item)
        if value.base.node.kind is Kind.CONSTANT:
            storage = item.untyped_storage()  # That of a NumPy array cannot be resized.
            states = (it.untyped_storage() for it in self._sandbox.tensors)
            if item.requires_grad or not storage.resizable() or any(it is storage for it in states):
                raise Untraceable("it returns a view of one of its own tensors or arrays")
        return value

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        """For the tracer's own work. An error in it ends the trace, since code that caught it would
        be branching on a size."""
        was, self._paused = self._paused, True
        try:
            yield
        except Untraceable as refusal:
            self._sandbox.refusal = self._sandbox.refusal or refusal
            raise
        except Exception as error:
            self._sandbox.refusal = self._sandbox.refusal or _failure(error)
            raise Untraceable(*self._sandbox.refusal.args) from error
        finally:
            self._paused = was

    @contextlib.contextmanager
    def inside(self, module: Any) -> Iterator[None]:
        outer = self._source, self.excluded
        if place := self._unit.locate(module):
            self._source, self.excluded = (self._source, True) if self.excluded else place
        try:
            yield
        finally:
            self._source, self.excluded = outer

    def call_module(self, shadow: Any, /, *args: Any, **kwargs: Any) -> Any:
        module, hooks = self._sandbox.originals.get(id(shadow)), self._stand_ins.hooks
        with self.inside(module):
            if not hooks.mode:
                return shadow._call_impl(*args, **kwargs)
            with hooks.calling(
                shadow if module is None else module
            ):  # NNCF replaces the instance's.
                return shadow.__class__._call_impl(shadow, *args, **kwargs)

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
        self._storages.add(tensor.untyped_storage())
        self._aliases[tensor] = alias or Alias(Memory(value, tensor._version))

    def _is_constant(self, item: Any) -> bool:
        if is_size(item):
            return False
        if type(item) not in purity.TENSORS or item.layout != torch.strided or item.is_quantized:
            self._refuse("it uses a sparse, quantised or subclassed tensor")
        if item not in self._known:
            if item.untyped_storage() in self._storages:
                self._refuse("it uses a tensor from code that cannot be traced")
            return True
        value, version = self._known[item]
        constant = value is None or value.node.kind is Kind.CONSTANT
        if constant:
            lost = any(item.untyped_storage() is it for it in self._overwritten)
        else:
            alias = self._aliases[item]
            lost = alias.memory.doubtful or alias.memory.version != item._version
            if not lost and version != item._version:
                self._bind(item, alias.read(self.nodes), alias)
        if lost:
            self._refuse("it changes a tensor through a view that cannot be followed")
        return constant

    def _value(self, item: Any) -> Value:
        if is_size(item):
            return item.value
        constant = self._is_constant(item)
        value, version = self._known.get(item, (None, 0))
        if constant and (value is None or version != item._version):
            kept = item.detach() if self._is_state(item) else item.clone()
            value = self._add(Node.call(Kind.CONSTANT, kept, (), Meta.of(item)))
            self._known[item] = value, item._version
        return value

    # Sizes

    def record_size(self, kind: Kind, func: Callable[..., Any], *operands: Any) -> Any:
        """Arithmetic gives another size, and a guard its plain outcome."""
        if self._paused and kind is Kind.GUARD:  # A dict is being read, whose keys hold sizes.
            return func(*map(_real, operands))
        with self._pause():
            args = [it.value if is_size(it) else it for it in operands]
            node = Node.call(kind, func, args, func(*map(_real, operands)))
            if kind is Kind.GUARD:
                node.site = users_site()
                if self._probe.fails(node):
                    return func is operator.ne
            value = self._add(node)
            value.data_dependent = any(it.data_dependent for it in node.operands)
            if kind is Kind.NUMBER:
                return make_size(self, value)
            if value.data_dependent:
                self._refuse("it branches on how many elements were selected")
            node.source = users_line()
            return value.example

    def hash_size(self, size: Any) -> int:
        if self._probe.sizes_hash_alike:
            return 0
        return hash(
            size.value.example
            if self._paused
            else self.record_size(Kind.GUARD, caches.as_key, size)
        )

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
        if self._paused:
            return func(*args, **kwargs)
        with self._pause():
            return self._op(func, tuple(args), kwargs)

    def _op(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        verb = name.rpartition(".")[2]
        if name == "Tensor.requires_grad":
            for tensor in self._guards.weights.tensors:
                self._guards.read(getattr, tensor, verb)
        asks_type = name == "Tensor.type" and len(args) + len(kwargs) == 1
        if name in METADATA or name == "Tensor.requires_grad" or asks_type:
            return func(*args, **kwargs)
        if name in SIZES:
            constant = self._is_constant(args[0])
            return func(*args, **kwargs) if constant else self._measure(name, *args, **kwargs)
        if finite.is_assumption(func):
            finite.require(args[0])
            return self.nodes.append(finite.guard(self._value(args[0])))
        if name == "torch.fused_moving_avg_obs_fake_quant":
            func, args, kwargs = _without_observer(*args, **kwargs)
        elif name == "Tensor.data":  # Unlike this, it would hide writes.
            func = torch.Tensor.detach
        elif verb in READS_LAYOUT or (
            verb in RESHAPES_IN_PLACE and id(args[0]) in self._argument_ids
        ):
            self._refuse(f"it uses {name}, which depends on a tensor's layout")
        elif verb in ADMINISTERS or verb.endswith("="):
            self._refuse(f"it uses {name}, which a trace would not repeat")
        changed = self._stand_ins.changed_settings()
        if changed.pop(torch.is_grad_enabled, False):
            self._refuse("it turns gradients on")
        if changed or torch._C._len_torch_function_stack() != self._modes - 1:
            self._refuse("it changes PyTorch's settings, such as autocast")
        self._on_op(self.nodes, name)
        return self._record(func, args, kwargs)

    def _fixed(self, item: Any) -> Any:
        """An op's argument that is no tensor."""
        if type(item) is np.ndarray and not item.dtype.hasobject:
            return self._sandbox.freeze(item)
        item = self._sandbox.original(item)
        if not (purity.is_immutable(item) or isinstance(item, type | int | float | str)):
            self._refuse(f"it hands a {type(item).__name__} to an op")
        return item

    def _record(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure = translate(flatten((args, kwargs), is_traced, leaves), self._fixed)
        node = Node(Kind.OP, func, structure, source=self._source, excluded=self.excluded)
        constant = all([*map(self._is_constant, leaves)])
        self._probe.used.update(map(id, leaves))
        node.operands = [] if constant else [self._value(leaf) for leaf in leaves]
        real = [*map(_real, leaves)]
        versions = {i: it._version for i, it in enumerate(real) if is_tensor(it)}
        args, kwargs = unflatten(node.structure, iter(real))
        name = name_of(func)
        verb = name.rpartition(".")[2]
        if purity.draws(func, verb, args, kwargs):
            self._refuse("it draws random numbers")
        result = func(*args, **kwargs)

        returned: list[Any] = []
        node.returns = flatten_results(result, returned)
        changed = {id(real[i]): i for i, version in versions.items() if real[i]._version != version}
        if changed and name.endswith("_"):
            changed = {id(real[0]): 0}  # Another operand may be a view of it.
        node.mutated = list(changed.values())
        if not (constant and verb in READS_VALUES):
            if len(changed) > 1 or not all(map(is_tensor, returned)):
                self._refuse(f"it reads a tensor's values, through {name}")
            if result is None and not changed:
                self._refuse(f"it uses {name}, which a trace would not repeat")
        if constant:
            for it in returned:
                if is_tensor(it) and not self._is_state(it) and it not in self._known:
                    self._known[it] = None, 0
                elif type(it) is np.ndarray:
                    self._sandbox.freeze(it)
            return result

        if verb in CONVERTS and result is real[0] and "memory_format" not in kwargs:
            return result
        # An op may return its operand for these sizes and not for others.
        operands = {id(it) for it in real} - changed.keys()
        returned = [it.detach() if id(it) in operands else it for it in returned]
        results = [*returned, *(real[i] for i in node.mutated)]
        selects = _selects(node, args, kwargs)
        for i in node.mutated:
            selects = node.operands[i].data_dependent
            if node.operands[i].node.kind is Kind.CONSTANT:
                if not real[i].untyped_storage().resizable():
                    self._refuse("it writes into a NumPy array")
                self._overwritten.append(real[i].untyped_storage())
        first = self._aliases.get(real[0]) if real and is_tensor(real[0]) else None
        self.nodes.append(node)
        for index, tensor in enumerate(results):
            if self._is_state(tensor):
                self._refuse("it changes its own tensors")
            node.results.append(value := Value(node, Meta.of(tensor), selects))
            alias = self._aliases.get(tensor)
            if alias and alias.memory.version != tensor._version:
                alias.write(value, tensor._version, self.nodes)
            elif is_tensor(real[0]) and tensor.untyped_storage() is real[0].untyped_storage():
                alias = alias or (first and first.through(node, index))
                node.views = not node.mutated
            self._bind(tensor, value, alias)
            may_share = node.views or node.verb in MAY_COPY or "memory_format" in kwargs
            if first and not alias and may_share and node.verb != "clone":
                first.memory.adopt(self._aliases[tensor].memory)
        return unflatten(node.returns, iter(returned))


def _failure(error: Exception) -> Untraceable:
    """The exception would tell users more about the trace than about their code."""
    log.debug("tracing raised", exc_info=error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return Untraceable(f"it does something that a trace cannot follow{users_line(frames[-1])}")


def _real(item: Any) -> Any:
    return item.value.example if is_size(item) else item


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
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The fused op writes its operands even when it observes nothing."""
    if observer_on:
        raise Untraceable("its quantiser's observer is on")
    if not quantiser_on:
        return torch.clone, (x,), {}
    if per_channel:
        return torch.fake_quantize_per_channel_affine, (x, scale, zero, axis, low, high), {}
    return torch.fake_quantize_per_tensor_affine, (x, scale, zero, low, high), {}
