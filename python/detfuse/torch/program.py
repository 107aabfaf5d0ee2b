"""Runs a divided trace."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from .maps import Map, settle
from .nodes import CHANNELS_LAST, Kind, Node, Trace, Value
from .part import Part
from .tracer import is_tensor
from .trees import flatten_results


class Miss(Exception):
    """The trace does not hold for these arguments."""


def _run_node(node: Node, operands: list[Any]) -> list[Any]:
    if node.kind is Kind.CONSTANT:
        return [node.func]
    # Steps are reordered and views become copies, so no op may really write in place.
    for i in node.mutated:
        copy = operands[i].clone()
        operands = [
            copy if it is node.operands[i] else x
            for it, x in zip(node.operands, operands, strict=True)
        ]
    if node.kind is Kind.EXCLUDED:
        settle(operands)
    args, kwargs = node.arguments(operands)
    result = node.func(*args, **kwargs)
    if node.kind is Kind.GUARD and result != node.expected:
        raise Miss
    if node.kind in (Kind.GUARD, Kind.NUMBER):
        return [result]
    results: list[Any] = []
    if flatten_results(result, results) != node.expected:
        raise Miss
    results += [operands[i] for i in node.mutated]
    for value, tensor in zip(node.results, results, strict=True):
        meta = value.example
        if not is_tensor(tensor) or (tensor.dtype, tensor.dim()) != (meta.dtype, len(meta.shape)):
            raise Miss
    return results


class Program:
    """The outputs among `marked` become `Map`s if a plan makes them channels-last."""

    def __init__(self, trace: Trace, steps: list[Node | Part], marked: Collection[Value]) -> None:
        self.steps, self.parts = steps, [step for step in steps if isinstance(step, Part)]
        self._inputs, self._outputs, self._written = trace.inputs, trace.outputs, trace.written
        last_reader = {value: step for step in steps for value in step.operands}
        self._spent: dict[Node | Part, list[Value]] = {step: [] for step in steps}
        for value in last_reader.keys() - trace.wanted():
            self._spent[last_reader[value]].append(value)
        self._maps = {
            value: {axis for axis, extent in enumerate(port.shape) if isinstance(extent, int)}
            for part in self.parts
            for value, port in zip(part.results, part.model.outputs, strict=True)
            if value in marked and port.channels_last and value.example.order != CHANNELS_LAST
        }
        for node in trace.nodes:
            if node.kind is Kind.CONSTANT and node not in self._spent:  # A plan has its own copy.
                node.func = None

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        if self._written:
            tensors = {id(it): it for it in arguments if is_tensor(it)}.values()
            if len({it.untyped_storage()._cdata for it in tensors}) < len(tensors):
                raise Miss  # The write would have to show in another argument.
        values = dict(zip(self._inputs, arguments, strict=True))
        for step in self.steps:
            operands = [values[value] for value in step.operands]
            results = step.run(operands) if isinstance(step, Part) else _run_node(step, operands)
            values.update(zip(step.results, results, strict=True))
            for value in self._spent[step]:
                del values[value]
        for i, value in self._written.items():
            values[value] = arguments[i].copy_(values[value])
        for value, fixed_axes in self._maps.items():
            if type(values[value]) is torch.Tensor and value not in self._written.values():
                Map.mark(values[value], fixed_axes)
        return [
            values[it].clone() if it.node.kind is Kind.CONSTANT else values[it]
            for it in self._outputs
        ]
