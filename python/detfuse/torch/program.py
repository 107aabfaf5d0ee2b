"""Runs a partitioned trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._arrays import Torch
from .._model import Model
from .capture.nodes import Kind, Node, Trace, Value
from .capture.trees import flatten_results


class Miss(Exception):
    """The trace does not hold for these arguments."""


@dataclass(eq=False)
class Part:
    """The nodes of a trace that became one plan."""

    model: Model
    device: torch.device
    nodes: list[Node]
    operands: list[Value]
    results: list[Value]
    orders: list[Sequence[int]]  # Of each result's axes in memory.

    def run(self, operands: list[Any]) -> list[torch.Tensor]:
        """A number goes in as the extent of an empty tensor."""
        library = Torch(self.device)
        tensors = [
            library.empty([0, it], "uint8", [0, 1]) if type(it) is int else it for it in operands
        ]
        return self.model._run(library, tensors, orders=self.orders)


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
    args, kwargs = node.arguments(operands)
    result = node.func(*args, **kwargs)
    if node.kind is Kind.GUARD and result != node.results[0].example:
        raise Miss
    if node.kind in (Kind.GUARD, Kind.NUMBER):
        return [result]
    results: list[Any] = []
    if flatten_results(result, results) != node.returns:
        raise Miss
    results += [operands[i] for i in node.mutated]
    for value, tensor in zip(node.results, results, strict=True):
        expected = value.example.dtype, len(value.example.shape)
        if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.dim()) != expected:
            raise Miss
    return results


class Program:
    def __init__(self, trace: Trace, steps: list[Node | Part]) -> None:
        self.steps, self.parts = steps, [step for step in steps if isinstance(step, Part)]
        self._inputs, self._outputs, self.written = trace.inputs, trace.outputs, trace.written
        last_reader = {value: step for step in steps for value in step.operands}
        self._spent: dict[Node | Part, list[Value]] = {step: [] for step in steps}
        for value in last_reader.keys() - trace.wanted():
            self._spent[last_reader[value]].append(value)
        # The caller may write into its results, so a constant among them is copied in each run.
        self._copied = {it.base for it in trace.outputs if it.base.node.kind is Kind.CONSTANT}
        for node in trace.nodes:
            if node.kind is Kind.CONSTANT and node not in self._spent:  # A plan has its own copy.
                node.func = None

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._inputs, arguments, strict=True))
        for step in self.steps:
            operands = [values[value] for value in step.operands]
            results = step.run(operands) if isinstance(step, Part) else _run_node(step, operands)
            if not self._copied.isdisjoint(step.results):
                results = [results[0].clone()]
            values.update(zip(step.results, results, strict=True))
            for value in self._spent[step]:
                del values[value]
        for i, value in self.written.items():
            values[value] = arguments[i].copy_(values[value])
        return [values[it] for it in self._outputs]
