"""From the nodes of a trace to the IR."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ..._reports import Error
from ..capture.nodes import Kind, Node, Value
from . import layers, pointwise, views
from .builder import Builder, Dim, Extent, Operand, Unsupported, promoted, require
from .table import RULES

__all__ = ["RULES", "Lowering", "layers", "pointwise", "views"]

EXACT = {operator.add, operator.sub, operator.mul}


class Lowering:
    """`outside` gives a symbol for a size that does not follow from the values lowered so far."""

    def __init__(self, builder: Builder, outside: Callable[[Value], Dim]) -> None:
        self.builder, self._outside = builder, outside
        self.tensors: dict[Value, Operand] = {}
        self.shapes: dict[Value, list[Dim]] = {}

    def bind(self, value: Value, operand: Operand) -> None:
        self.tensors[value], self.shapes[value] = operand, operand.shape

    def number(self, value: Value) -> Any:
        """A constant, or else an `Extent`."""
        node = value.node
        if node.kind is Kind.SIZE:
            tensor, axis = node.arguments()[0]
            return self.shapes[tensor][axis] if tensor in self.shapes else self._outside(value)
        if node.kind is Kind.NUMBER:
            try:
                args = node.arguments([self.number(it) for it in node.operands])[0]
                if not any(isinstance(it, Extent) for it in args):
                    return value.example
                if node.func in EXACT or node.func is operator.floordiv and _is_positive(args[1]):
                    return node.func(*args)
            except Unsupported:
                pass
        require(type(value.example) is int and value.example >= 0, "an argument depends on a size")
        return self._outside(value)

    def _operand(self, value: Value) -> Any:
        if not value.is_tensor:
            return self.number(value)
        if value.node.kind is Kind.CONSTANT and value not in self.tensors:
            self.bind(value, self.builder.constant(value.node.func))
        require(value in self.tensors, f"an operand of {value.example.dtype} is not supported")
        return self.tensors[value]

    def _widened(self, operand: Any) -> Any:
        """Autocast has some ops, such as softmax, take 16-bit floats as fp32."""
        b = self.builder
        narrow = isinstance(operand, Operand) and operand.dtype in b.numerics.autocast
        return b.cast(operand, b.result) if narrow and b.result == torch.float32 else operand

    def lower(self, node: Node) -> None:
        """Binds the results that the IR can give. Raises `Unsupported`."""
        b = self.builder
        require(node.name in RULES, "detfuse has no such op")
        require(list(node.mutated) in ([], [0]) and node.results, "it writes into another tensor")
        b.graph.set_source(node.source or node.name)
        first = node.results[0].example
        b.result, b.on_cpu = first.dtype, first.device.type == "cpu"
        try:
            operands = [self._widened(self._operand(it)) for it in node.operands]
            if node.mutated:  # It computes as it otherwise would, and then stores.
                b.result = promoted(*(it for it in operands if isinstance(it, Operand)))
            args, kwargs = node.arguments(operands)
            made = RULES[node.name].lower(b, *args, **kwargs)
            if node.mutated:
                b.same(made.shape, operands[0].shape)
                made = b.cast(made, first.dtype)
        except Error as error:
            raise Unsupported(str(error)) from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Unsupported("detfuse does not take these arguments") from error
        operands = made if isinstance(made, list) else [made] * len(node.results)
        pairs = [it for it in zip(node.results, operands, strict=True) if it[1]]
        for value, operand in pairs:
            same_shape = tuple(map(b.example, operand.shape)) == value.example.shape
            require(
                same_shape and operand.dtype == value.example.dtype, "its result's type differs"
            )
        for value, operand in pairs:
            self.bind(value, operand)


def _is_positive(divisor: Dim) -> bool:
    return isinstance(divisor, int) and divisor > 0
