"""A function, traced and compiled for one kind of call."""

from collections.abc import Sequence
from typing import Any

import torch

from .._reports import Error
from .capture.calls import Call, CompileUnit
from .capture.guards import Guards
from .capture.nodes import Kind, Meta, Node, Trace
from .capture.selections import count_in_plans, pool_all_rows
from .capture.strides import guard_moved_axes
from .capture.tracer import Tracer, is_tensor
from .capture.trees import Untraceable, unflatten
from .options import Options
from .partition import partition
from .program import Miss, Program
from .rules.lowering import Lowering
from .rules.numerics import Numerics
from .rules.table import HEAVY_OPS
from .size_guards import pins

# The trace's own run is held against the compiled one, to catch a fault of the compiler's.
# Quantisers let two right answers drift apart, so only a gross difference counts.
GROSS_ERROR = 0.25
PIECE = 1 << 22  # Results are compared this many elements at a time. Pasted masks are huge.


class NothingToCompile(Untraceable):
    pass


class Failure(Untraceable):
    """What went wrong, as against what the function does that no trace can stand for."""


def _signature(call: Call, numerics: Numerics) -> list[Any]:
    """PyTorch's settings, what a new tensor is made as, and then each tensor's kind and the first
    argument that is the same tensor."""
    new, first = torch.empty(0), dict[int, int]()
    return [numerics, new.dtype, new.device] + [
        (type(it), it.dtype, it.device, it.dim(), it.requires_grad, first.setdefault(id(it), i))
        if is_tensor(it)
        else None
        for i, it in enumerate(call.arguments)
    ]


def _copies(arguments: Sequence[Any]) -> list[Any]:
    with torch.inference_mode(False):
        made = {
            id(it): torch.Tensor._make_subclass(type(it), it.detach().clone(), it.requires_grad)
            for it in arguments
            if is_tensor(it)
        }
    return [made.get(id(it), it) for it in arguments]


def _is_far(got: Any, wanted: Any) -> bool:
    if not is_tensor(wanted):
        return bool(got != wanted)
    if got.shape != wanted.shape:
        return True
    error = size = 0.0
    for pieces in zip(*(it.reshape(-1).split(PIECE) for it in (got, wanted)), strict=True):
        a, b = (it.double().nan_to_num(0, 0, 0) for it in pieces)
        error, size = error + (a - b).square().sum(), size + b.square().sum()
    return bool(error**0.5 > GROSS_ERROR * (size**0.5 + 1e-5))


def _require_work(lowering: Lowering) -> None:
    heavy = [it for it in lowering.nodes if it.kind is Kind.OP and it.name in HEAVY_OPS]
    if any(map(lowering.lowers, heavy)):
        return
    for node in heavy:
        if not node.excluded:
            raise Untraceable(f"its {node.verb} cannot be compiled: {lowering.left[node]}")
    raise NothingToCompile("it has no conv, linear layer or RoIAlign")


class Specialisation:
    """Raises `Untraceable` if it cannot be made."""

    def __init__(self, unit: CompileUnit, options: Options, call: Call, guards: Guards) -> None:
        self.guards, self.device, self._structure = guards, call.tensors[0].device, call.structure
        self._options, self._numerics = options, options.numerics(self.device)
        self._signature = _signature(call, self._numerics)
        self._orders = [Meta.of(it).order for it in call.tensors]
        trace, expected = self._trace(unit, call)
        self._results, self._warnings = trace.structure, trace.warnings
        with torch.inference_mode(False), torch.no_grad():
            self._compile(unit, trace)
        self._check(unit, call, expected)

    def _trace(self, unit: CompileUnit, call: Call) -> tuple[Trace, list[Any]]:
        started = False

        def before_heavy_work(nodes: list[Node], name: str) -> None:
            """Code that resizes images is refused here, and not after a run of the backbone."""
            nonlocal started
            if not started and name in HEAVY_OPS:
                started, inputs = True, [it.results[0] for it in nodes if it.kind is Kind.INPUT]
                if not unit.whole and any(it.kind is Kind.GUARD for it in nodes):
                    self._lower(unit, Trace(nodes, inputs, [], None, {}))

        return Tracer(unit, self.guards, before_heavy_work).run(call, _copies(call.arguments))

    def _lower(self, unit: CompileUnit, trace: Trace) -> Lowering:
        lowering = Lowering(trace, self.device, self._numerics, of_lists=unit.selects)
        for node in () if unit.whole else lowering.nodes:
            if node.kind is Kind.GUARD and pins(lowering, node):
                raise Untraceable(f"it needs one fixed size ({node.source})")
        return lowering

    def _compile(self, unit: CompileUnit, trace: Trace) -> None:
        pool_all_rows(trace)
        if unit.selects:
            count_in_plans(trace)
        guard_moved_axes(trace)
        _require_work(lowering := self._lower(unit, trace))
        try:
            self.program = Program(trace, partition(trace, lowering, self._options))
        except Error as error:
            raise Failure(f"it does not compile: {error}") from error
        _require_work(lowering)  # The parts may have given ops back.
        self.left = lowering.left

    def _check(self, unit: CompileUnit, call: Call, expected: list[Any]) -> None:
        """Unless it writes into its arguments, this run also serves the call."""
        try:
            with torch.no_grad():
                written = self.program.written
                results = self.program.run(_copies(call.arguments) if written else call.arguments)
        except (Error, Miss) as error:
            raise Failure(f"its compiled form does not run: {error}") from error
        if any(map(_is_far, results, expected)):
            if unit.selects:  # No fault is needed for that.
                raise Untraceable("its scores are so close that rounding changes what it selects")
            raise Failure("its compiled form gave another result")
        call.first_run = None if written else (self, results)

    def fits(self, call: Call) -> bool:
        return self._structure == call.structure and self.takes_tensors_of(call)

    def takes_tensors_of(self, call: Call) -> bool:
        """In another layout they would give results of other strides, and take slow kernels."""
        return self._signature == _signature(call, self._options.numerics(self.device)) and all(
            Meta.of(tensor).order == order or tensor.permute(order).is_contiguous()
            for tensor, order in zip(call.tensors, self._orders, strict=True)
        )

    def run(self, call: Call) -> Any:
        """Raises `Miss` if the arguments share with the state, or each other, what the trace's
        did not."""
        if not self.guards.objects.keys().isdisjoint(call.identities()):
            raise Miss
        for written in (call.arguments[i] for i in self.program.written):
            others = (it for it in call.tensors + self.guards.weights.tensors if it is not written)
            if any(it.untyped_storage() is written.untyped_storage() for it in others):
                raise Miss
        specialisation, results = call.first_run or (None, [])
        results = results if specialisation is self else self.program.run(call.arguments)
        try:
            for issue in self._warnings:
                issue()
        except Warning as error:  # The function's own code may catch it.
            raise Miss from error
        return unflatten(self._results, iter(results), list(call.objects))
