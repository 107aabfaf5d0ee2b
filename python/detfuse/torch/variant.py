"""A function, traced and compiled for one kind of call."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from .._reports import Error
from .builder import Unsupported
from .lowering import RULES
from .maps import Map, settle
from .nodes import CHANNELS_LAST, Kind, Meta, Node, Trace
from .partition import Partition
from .program import Miss, Program
from .selections import pool_all_rows
from .subject import Call, Subject
from .survey import Survey
from .tracer import Tracer, is_tensor
from .trees import Untraceable, unflatten
from .watch import Generators, Watch, undone

# The trace's own run is held against the compiled one, to catch what it could not see. Quantisers
# let two right answers drift apart, so only a gross difference counts.
GROSS_ERROR = 0.25


class NothingToCompile(Untraceable):
    pass


class Failure(Untraceable):
    """What went wrong, as against what the function does that no trace can stand for."""


def _signature(arguments: Sequence[Any]) -> list[Any]:
    """Each tensor's kind, and the first argument that is the same tensor."""
    first: dict[int, int] = {}
    return [
        (it.dtype, it.device, it.dim(), first.setdefault(id(it), i)) if is_tensor(it) else None
        for i, it in enumerate(arguments)
    ]


def _copies(arguments: Sequence[Any], keep_maps: bool) -> list[Any]:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        clone = tensor.clone()
        if type(tensor) is Map:
            Map.mark(clone, tensor.fixed_axes)
        return clone

    with torch._C.DisableTorchFunctionSubclass():
        made = {id(it): copy(it) if is_tensor(it) else it for it in arguments}
    copies = [made[id(it)] for it in arguments]
    settle(() if keep_maps else copies)
    return copies


def _is_far(got: Any, wanted: Any, error: float = GROSS_ERROR) -> bool:
    if not is_tensor(wanted):
        return bool(got != wanted)
    if got.shape != wanted.shape:
        return True
    got, wanted = (it.double().nan_to_num(0, 0, 0) for it in (got, wanted))
    return bool((got - wanted).norm() > error * (wanted.norm() + 1e-5))


class Variant:
    """Raises `Untraceable` if it cannot be made."""

    def __init__(self, subject: Subject, call: Call, watch: Watch) -> None:
        self.watch, self.device, self._structure = watch, call.tensors[0].device, call.structure
        self._read_numerics = functools.partial(subject.settings.target.numerics, self.device)
        self._numerics = self._read_numerics()
        with torch._C.DisableTorchFunctionSubclass():
            self._signature = _signature(call.arguments)
            self._channels_last = {
                i: type(it) is Map or Meta.of(it).order == CHANNELS_LAST
                for i, it in enumerate(call.arguments)
                if is_tensor(it) and it.dim() == 4
            }
        with torch.inference_mode(False), torch.no_grad():
            trace, expected = self._trace(subject, call)
            self._results = trace.structure
            self._compile(subject, call, trace)
            self._check(subject, call, expected)

    def _trace(self, subject: Subject, call: Call) -> tuple[Trace, list[Any]]:
        generators, random = Generators(), threading.active_count() == 1
        try:
            trace, results = self._trace_once(subject, call)
            if generators.drawn():
                # Another thread may have drawn them.
                again = results if random else self._trace_once(subject, call)[1]
                if random := random or any(map(_is_far, results, again, itertools.repeat(0))):
                    raise Untraceable("it draws random numbers")
            return trace, results
        finally:
            if random:
                generators.restore()

    def _trace_once(self, subject: Subject, call: Call) -> tuple[Trace, list[Any]]:
        started = False

        def before_heavy_work(nodes: list[Node], name: str) -> None:
            """Code that resizes images is refused here, and not after a run of the backbone."""
            nonlocal started
            if not started and name in RULES and RULES[name].heavy:
                started, inputs = True, [it.results[0] for it in nodes if it.kind is Kind.INPUT]
                self._survey(subject, call, Trace(nodes, inputs, [], None, {}))

        arguments = _copies(call.arguments, False)
        if not self.watch.objects_hold():
            raise Untraceable("another thread changes state that it can reach")
        tracer = Tracer(self.watch, subject.path, before_heavy_work, self._read_numerics)
        try:
            with undone(subject.settings.excluded):
                traced = tracer.run(subject.function, call.structure, arguments)
        finally:
            if not tracer.settled:
                self.watch.restore()
        if any(id(it) in subject.settings.unguarded for it in self.watch.modules()):
            raise Untraceable("it holds an excluded module where optimize cannot replace it")
        return traced

    def _survey(self, subject: Subject, call: Call, trace: Trace) -> Survey:
        fixed = [getattr(it, "fixed_axes", ()) for it in call.arguments]
        survey = Survey(trace, self.device, self._numerics, fixed)
        for node in () if subject.whole else survey.nodes:
            if node.kind is Kind.GUARD and survey.pins(node):
                raise Untraceable(f"it needs one fixed size ({node.source})")
        return survey

    def _compile(self, subject: Subject, call: Call, trace: Trace) -> None:
        pool_all_rows(trace)
        survey = self._survey(subject, call, trace)
        marked = trace.outputs if subject.marks_maps else []
        given = [trace.inputs[i] for i, last in self._channels_last.items() if last]
        partition = Partition(trace, survey, {*marked, *given})
        if not partition.inside:
            for node, why in survey.left.items():
                if node.name in RULES and RULES[node.name].heavy:
                    raise Untraceable(f"its {node.verb} cannot be compiled: {why}")
            raise NothingToCompile("it has no conv, linear layer or RoIAlign")
        try:
            self.program = Program(trace, partition.steps(subject.settings.target), marked)
        except (Error, Unsupported) as error:
            raise Failure(f"it does not compile: {error}") from error
        self.left = survey.left

    def _check(self, subject: Subject, call: Call, expected: list[Any]) -> None:
        try:
            with undone(subject.settings.excluded):
                results = self.program.run(_copies(call.arguments, True))
        except (Error, Miss) as error:
            raise Failure(f"its compiled form does not run: {error}") from error
        if any(map(_is_far, results, expected)):
            raise Failure("its compiled form gave another result")

    def fits(self, call: Call) -> bool:
        return self._structure == call.structure and self.takes_tensors_of(call)

    def takes_tensors_of(self, call: Call) -> bool:
        """A map in the other layout would take slow kernels."""
        if self._numerics != self._read_numerics():
            return False
        with torch._C.DisableTorchFunctionSubclass():
            if self._signature != _signature(call.arguments):
                return False
            for i, channels_last in self._channels_last.items():
                x = call.arguments[i]
                layouts = x.is_contiguous(), x.is_contiguous(memory_format=torch.channels_last)
                if layouts == (channels_last, not channels_last):
                    return False
        return True

    def run(self, call: Call) -> Any:
        return unflatten(self._results, iter(self.program.run(call.arguments)))
