"""Runs the nodes of a trace that stay with PyTorch, and the plans between them."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from .nodes import Effect, Kind, Node, Value
from .trees import flatten_results


class Miss(Exception):
    """The trace does not hold for these arguments."""


class Declined(Miss):
    """Nor would another trace. It has the reason."""


class Plan(Protocol):
    operands: list[Value]
    results: list[Value]

    def run(self, operands: list[Any]) -> list[torch.Tensor]: ...


def _run_node(node: Node, operands: list[Any], effects: list[Effect]) -> list[Any]:
    if node.kind is Kind.CONSTANT:
        return [node.func]
    if node.kind is Kind.STATE:
        results, effect = node.func(*operands)
        effects += [effect] if effect else []
        return results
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
    if node.kind is not Kind.OP:
        return [result]
    results = []
    if flatten_results(result, results) != node.returns:
        raise Miss
    results += [operands[i] for i in node.mutated]
    for value, tensor in zip(node.results, results, strict=True):
        expected = value.example.dtype, len(value.example.shape)
        if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.dim()) != expected:
            raise Miss
    return results


class Steps:
    def __init__(
        self, steps: Sequence[Node | Plan], inputs: list[Value], outputs: list[Value]
    ) -> None:
        self.steps, self._inputs, self._outputs = steps, inputs, outputs
        last_reader = {value: step for step in steps for value in step.operands}
        self._spent: dict[Node | Plan, list[Value]] = {step: [] for step in steps}
        for value in last_reader.keys() - outputs:
            self._spent[last_reader[value]].append(value)
        # The caller may write into its results, so a constant among them is copied in each run.
        bases = (it.base for it in outputs if it.is_tensor)
        self._copied = {it for it in bases if it.node.kind is Kind.CONSTANT}

    def run(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Effect]]:
        """The outputs, and what is to be done once the caller has accepted them."""
        values, effects = dict(zip(self._inputs, arguments, strict=True)), list[Effect]()
        for step in self.steps:
            operands = [values[value] for value in step.operands]
            results = (
                _run_node(step, operands, effects) if isinstance(step, Node) else step.run(operands)
            )
            if not self._copied.isdisjoint(step.results):
                results = [results[0].clone()]
            values.update(zip(step.results, results, strict=True))
            for value in self._spent[step]:
                del values[value]
        return [values[it] for it in self._outputs], effects
