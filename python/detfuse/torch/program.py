"""Runs a partitioned trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._arrays import Torch
from .._model import Model
from .capture.nodes import Effect, Kind, Node, Trace, Value
from .capture.steps import Steps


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


class Program:
    def __init__(self, trace: Trace, steps: list[Node | Part]) -> None:
        self.steps, self.parts = steps, [step for step in steps if isinstance(step, Part)]
        self._steps, self.written = Steps(steps, trace.inputs, trace.wanted()), trace.written
        self._outputs = trace.outputs
        for node in {*trace.nodes}.difference(steps):
            if node.kind is Kind.CONSTANT:  # A plan has its own copy.
                node.func = None

    def run(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Effect]]:
        results, effects = self._steps.run(arguments)
        count = len(self._outputs)
        written = {
            value: arguments[i].copy_(result)
            for (i, value), result in zip(self.written.items(), results[count:], strict=True)
        }
        return [*map(written.get, self._outputs, results)], effects
