"""A function, traced and compiled for one kind of call."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from .._reports import Error
from .capture import finite, nncf
from .capture.caches import Hashed, is_test
from .capture.calls import Call, CompileUnit
from .capture.comparison import is_far
from .capture.guards import Guards
from .capture.nodes import Kind, Meta, Node, Trace
from .capture.quantised_inputs import round_again
from .capture.selections import count_in_plans, pool_all_rows
from .capture.steps import Declined, Miss
from .capture.strides import guard_moved_axes
from .capture.tracer import Tracer, is_tensor
from .capture.trees import Untraceable, unflatten
from .options import Options
from .partition import partition
from .program import Program
from .rules.lowering import Lowering
from .rules.numerics import Numerics
from .rules.table import HEAVY_OPS
from .size_guards import pins

# The trace's own run is held against the compiled one, to catch a fault of the compiler's.
# Quantisers let two right answers drift apart, so only a gross difference counts.
GROSS_ERROR = 0.25


class NothingToCompile(Untraceable):
    pass


class Failure(Untraceable):
    """What went wrong, as against what the function does that no trace can stand for."""


def _signature(call: Call, numerics: Numerics) -> list[Any]:
    """PyTorch's settings, what a new tensor is made as, the place among NNCF's hooks, and then each
    tensor's kind and the first argument that is the same tensor."""
    new, first = torch.empty(0), dict[int, int]()
    return [numerics, new.dtype, new.device, call.position] + [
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


def _require_work(lowering: Lowering) -> None:
    heavy = [it for it in lowering.nodes if it.kind is Kind.OP and it.name in HEAVY_OPS]
    if any(map(lowering.lowers, heavy)):
        return
    for node in heavy:
        if not node.excluded:
            raise Untraceable(f"its {node.verb} cannot be compiled: {lowering.left[node]}")
    raise NothingToCompile("it has no conv, linear layer or RoIAlign")


def _pinning(lowering: Lowering, at_first: bool = False) -> list[Node]:
    return [it for it in lowering.nodes if it.kind is Kind.GUARD and pins(lowering, it, at_first)]


def _require_free(pinning: list[Node]) -> None:
    if pinning:
        raise Untraceable(f"it needs one fixed size{pinning[0].source}")


_Traced = tuple[Trace, Lowering, list[Any]]  # The last are the outputs of the trace's own run.


class Specialisation:
    """Raises `Untraceable` if it cannot be made."""

    def __init__(self, unit: CompileUnit, options: Options, call: Call, guards: Guards) -> None:
        self.guards, self.device, self._structure = guards, call.tensors[0].device, call.structure
        self._options, self._numerics = options, options.numerics(self.device)
        self._signature = _signature(call, self._numerics)
        self._orders = [Meta.of(it).order for it in call.tensors]
        trace, lowering, expected = self._trace_past_caches(unit, call)
        self._results, self._warnings = trace.structure, trace.warnings
        with torch.inference_mode(False), torch.no_grad():
            self._compile(trace, lowering)
        self._check(unit, call, expected)

    def _trace_past_caches(self, unit: CompileUnit, call: Call) -> _Traced:
        """Code that seems to need one size may only have found it in a cache."""
        try:
            traced = self._trace(unit, call, self.guards, [])
        except Hashed as hashed:
            traced = self._trace(unit, call, Guards(), hashed.tests)
        # If that fails, it is tried with only those guards that would rule the trace out.
        failed: list[Node] = []
        for at_first in (True, False):
            tests = [*filter(is_test, _pinning(traced[1], at_first))]
            if tests and tests != failed:
                try:
                    # The first trace has seen what the cache holds, which may be out of date.
                    traced = *self._trace(unit, call, Guards(), tests)[:2], traced[2]
                    break
                except Untraceable:
                    failed = tests
        if not unit.whole:
            _require_free(_pinning(traced[1]))
        return traced

    def _trace(self, unit: CompileUnit, call: Call, guards: Guards, tests: list[Node]) -> _Traced:
        started = False

        def before_heavy_work(nodes: list[Node], name: str) -> None:
            """Code that resizes images is refused here, and not after a run of the backbone."""
            nonlocal started
            if not started and name in HEAVY_OPS:
                started, inputs = True, [it.results[0] for it in nodes if it.kind is Kind.INPUT]
                if not unit.whole and any(it.kind is Kind.GUARD for it in nodes):
                    pinning = _pinning(self._lower(unit, Trace(nodes, inputs, [], None, {})))
                    _require_free([it for it in pinning if it.func is operator.pos])

        tracer = Tracer(unit, guards, before_heavy_work, tests)
        trace, expected = tracer.run(call, _copies(call.arguments))
        with torch.inference_mode(False), torch.no_grad():
            pool_all_rows(trace)
            if call.nncf_mode:
                round_again(trace, call.arguments, call.nncf_mode)
            trace.nodes += finite.guards_for(trace.nodes, nncf.QUANTISER)
            if unit.selects:
                count_in_plans(trace)
            guard_moved_axes(trace)
            self.guards, lowering = guards, self._lower(unit, trace)
        return trace, lowering, expected

    def _lower(self, unit: CompileUnit, trace: Trace) -> Lowering:
        return Lowering(trace, self.device, self._numerics, of_lists=unit.selects)

    def _compile(self, trace: Trace, lowering: Lowering) -> None:
        _require_work(lowering)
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
                ran = self.program.run(_copies(call.arguments) if written else call.arguments)
        except Declined:
            return
        except (Error, Miss) as error:
            raise Failure(f"its compiled form does not run: {error}") from error
        if any(is_far(*it, GROSS_ERROR) for it in zip(ran[0], expected, strict=True)):
            if unit.selects:  # No fault is needed for that.
                raise Untraceable("its scores are so close that rounding changes what it selects")
            raise Failure("its compiled form gave another result")
        call.first_run = None if written else (self, ran)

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
        did not. It leaves its effects to the caller, in `call.effects`."""
        if not self.guards.objects.keys().isdisjoint(call.identities()):
            raise Miss
        for written in (call.arguments[i] for i in self.program.written):
            others = (it for it in call.tensors + self.guards.weights.tensors if it is not written)
            if any(it.untyped_storage() is written.untyped_storage() for it in others):
                raise Miss
        specialisation, ran = call.first_run or (None, ([], []))
        results, effects = ran if specialisation is self else self.program.run(call.arguments)
        try:
            for issue in self._warnings:
                issue()
        except Warning as error:  # The function's own code may catch it.
            raise Miss from error
        call.effects = effects
        return unflatten(self._results, iter(results), list(call.objects))
