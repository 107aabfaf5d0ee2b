"""A function, traced and compiled for one kind of call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._reports import Error
from .builder import Unsupported
from .maps import Map
from .nodes import CHANNELS_LAST, Kind, Meta, Trace
from .partition import Partition
from .program import Miss, Program
from .selections import pool_all_rows
from .survey import Survey
from .target import Target
from .tracer import Tracer, is_tensor
from .trees import Untraceable, unflatten
from .watch import Generators, Watch, undone

# The trace's own run is held against the compiled one, to catch what it could not see. Quantisers
# let two right answers drift apart, so only a gross difference counts.
GROSS_ERROR = 0.25


class NothingToCompile(Untraceable):
    pass


def _signature(arguments: Sequence[Any]) -> list[Any]:
    return [(it.dtype, it.device, it.dim()) if is_tensor(it) else None for it in arguments]


def _copies(arguments: Sequence[Any], keep_layout: bool) -> list[Any]:
    """Without `keep_layout`, a `Map` is copied as PyTorch would have made it."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) is Map and not keep_layout
        return tensor.clone(
            memory_format=torch.contiguous_format if plain else torch.preserve_format
        )

    with torch._C.DisableTorchFunctionSubclass():
        return [copy(it) if is_tensor(it) else it for it in arguments]


def _is_far(got: Any, wanted: Any) -> bool:
    if not is_tensor(wanted):
        return bool(got != wanted)
    if got.shape != wanted.shape:
        return True
    got, wanted = (it.double().nan_to_num(0, 0, 0) for it in (got, wanted))
    return bool((got - wanted).norm() > GROSS_ERROR * wanted.norm() + 1e-6)


class Variant:
    """A trace that holds for one size alone is refused, unless it is `whole`."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Any,
        arguments: list[Any],
        *,
        watch: Watch,
        path: str,
        excluded: list[nn.Module],
        target: Target,
        marks_maps: bool,
        whole: bool,
    ) -> None:
        self.watch, self._structure, self._signature = watch, structure, _signature(arguments)
        tensors = {i: it for i, it in enumerate(arguments) if is_tensor(it)}
        self.device = next(iter(tensors.values())).device
        with torch._C.DisableTorchFunctionSubclass():
            last = {i for i, it in tensors.items() if Meta.of(it).order == CHANNELS_LAST}
        last |= {i for i, it in tensors.items() if type(it) is Map}
        self._channels_last = {i: i in last for i, it in tensors.items() if it.dim() == 4}
        fixed = [getattr(it, "fixed_axes", ()) for it in arguments]

        with torch.inference_mode(False), torch.no_grad():
            trace, expected = self._trace(function, arguments, path, excluded)
            self._results = trace.structure
            pool_all_rows(trace)
            survey = Survey(trace, self.device, fixed)
            marked = trace.outputs if marks_maps else []
            partition = Partition(trace, survey, {*marked, *(trace.inputs[i] for i in last)})
            if not partition.inside:
                raise NothingToCompile(
                    "it has no conv, linear layer or RoIAlign that can be compiled"
                )
            for node in survey.nodes:
                if node.kind is Kind.GUARD and node.pins and not whole:
                    if any(map(survey.varies, node.operands)):
                        raise Untraceable(f"it needs one fixed size ({node.source})")
            try:
                self.program = Program(trace, partition.steps(target), marked)
            except (Error, Unsupported) as error:
                raise Untraceable(f"it does not compile: {error}") from error
            self.left = survey.left
            self._check(arguments, expected, excluded)

    def _trace(
        self,
        function: Callable[..., Any],
        arguments: list[Any],
        path: str,
        excluded: list[nn.Module],
    ) -> tuple[Trace, list[Any]]:
        generators, tracer = Generators(), Tracer(self.watch, path)
        try:
            with undone(excluded):
                traced = tracer.run(function, self._structure, _copies(arguments, False))
        finally:
            changed, random = self.watch.restore(), generators.restore()
        if changed or random:
            raise Untraceable("it draws random numbers" if random else "it changes its own state")
        return traced

    def _check(self, arguments: list[Any], expected: list[Any], excluded: list[nn.Module]) -> None:
        try:
            with undone(excluded):
                results = self.program.run(_copies(arguments, True))
        except (Error, Miss) as error:
            raise Untraceable(f"its compiled form does not run: {error}") from error
        if any(map(_is_far, results, expected)):
            raise Untraceable("its compiled form gave another result")

    def fits(self, structure: Any, arguments: list[Any]) -> bool:
        """A map in the other layout would take slow kernels."""
        if self._structure != structure or self._signature != _signature(arguments):
            return False
        for i, channels_last in self._channels_last.items():
            x = arguments[i]
            layouts = x.is_contiguous(), x.is_contiguous(memory_format=torch.channels_last)
            if layouts == (channels_last, not channels_last):
                return False
        return True

    def run(self, arguments: list[Any]) -> Any:
        return unflatten(self._results, iter(self.program.run(arguments)))
