"""From a trace to one graph of the IR, in which what stays with PyTorch is opaque."""

import contextlib
import dataclasses
import operator
from typing import Any

import torch

from ... import _native
from ..._reports import Error
from ..capture.nodes import Kind, Node, Trace, Value, live_nodes
from . import aten, boxes, detections, layers, pointwise, products, views
from .builder import Builder, Dim, Extent, Operand, Unsupported, promoted, require
from .numerics import Numerics
from .table import RULES

__all__ = ["RULES", "VIEWED", "Lowering"]
_FILL_THE_TABLE = aten, boxes, detections, layers, pointwise, products, views

EXACT = {operator.add, operator.sub, operator.mul}
VIEWED = "a result is a view, as it is in eager code"


class Lowering:
    """The graph's symbols are its `roots`: the extents of the inputs and of what PyTorch computes,
    each with its axis, and the numbers that the IR cannot work out."""

    def __init__(
        self, trace: Trace, device: torch.device, numerics: Numerics, of_lists: bool
    ) -> None:
        self.nodes, self.device = live_nodes(trace.nodes, trace.wanted()), device
        self.builder = Builder(_native.Graph.unfolded(), numerics)
        self.builder.of_lists = of_lists
        self.left: dict[Node, str] = {}  # What stays with PyTorch, and why.
        self.roots: dict[str, tuple[Value, int | None]] = {}
        self.tensors: dict[Value, Operand] = {}
        self._numbers: dict[Value, Extent] = {}
        self._places = {node: i for i, node in enumerate(self.nodes)}
        self._used = {*trace.wanted(), *(it for node in self.nodes for it in node.operands)}
        for value in trace.wanted():
            while value.node.views:
                self.left[value.node] = VIEWED
                value = value.node.operands[0]
        self.left |= {node: "it is excluded" for node in self.nodes if node.excluded}
        for node in self.nodes:
            if self.lowers(node):
                self._attempt(node)
            if node.kind in (Kind.INPUT, Kind.STATE) or node in self.left:
                self._add_roots(node)
        # With the later facts, the IR may be able to work these out after all.
        for value, symbol in list(self._numbers.items()):
            self.builder.equate(symbol, self.number(value))

    def lowers(self, node: Node) -> bool:
        return node.kind is Kind.OP and node not in self.left

    def shape(self, value: Value) -> list[Dim]:
        return (
            [*map(self.builder.resolve, self.tensors[value].shape)] if value in self.tensors else []
        )

    def number(self, value: Value) -> Any:
        """A constant, or else an `Extent`."""
        node = value.node
        if node.kind is Kind.SIZE:
            tensor, axis = node.arguments()[0]
            return self.builder.resolve(self.tensors[tensor].shape[axis])
        if node.kind is Kind.NUMBER:
            with contextlib.suppress(Error):
                args = node.arguments([self.number(it) for it in node.operands])[0]
                if not any(isinstance(it, Extent) for it in args):
                    return value.example
                if node.func in EXACT or node.func is operator.floordiv and type(args[1]) is int:
                    return node.func(*args)
        require(type(value.example) is int and value.example >= 0, "an argument depends on a size")
        if value not in self._numbers:
            self._numbers[value] = self._root(value, None)
        return self.builder.resolve(self._numbers[value])

    def _root(self, value: Value, axis: int | None) -> Extent:
        example = value.example if axis is None else value.example.shape[axis]
        symbol = self.builder.symbol(example, self._places[value.node])
        self.roots[str(symbol)] = value, axis
        return symbol

    def _count(self, value: Value) -> Extent:
        symbol = self._root(value, 0)
        self.builder.counts.add(str(symbol))
        return symbol

    def _add_roots(self, node: Node) -> None:
        b = self.builder
        known = [self.tensors[it].id for it in node.operands if it in self.tensors]
        reads = [it for it in known if it]
        for value in filter(lambda it: it.is_tensor, node.results):
            dtype, axes = value.example.dtype, range(len(value.example.shape))
            shape: list[Dim] = [self._root(value, axis) for axis in axes]
            try:
                given = node.kind is Kind.INPUT
                made = b.input(dtype, shape) if given else b.opaque(dtype, shape, reads)
            except Error:
                made = Operand(0, dtype, shape)
            self.tensors[value] = made
            if b.of_lists and node.kind is Kind.INPUT and len(shape) == 2:
                b.fix(shape[1])

    def _operand(self, value: Value) -> Any:
        if not value.is_tensor:
            return self.number(value)
        if value.node.kind is Kind.CONSTANT and value not in self.tensors:
            self.tensors[value] = self.builder.constant(value.node.func)
        require(self.tensors[value].id, f"an operand of {value.example.dtype} is not supported")
        return dataclasses.replace(self.tensors[value], shape=self.shape(value))

    def _widened(self, operand: Any) -> Any:
        """Autocast has some ops, such as softmax, take 16-bit floats as fp32."""
        b = self.builder
        narrow = isinstance(operand, Operand) and operand.dtype in b.numerics.autocast
        return b.cast(operand, b.result) if narrow and b.result == torch.float32 else operand

    def _attempt(self, node: Node) -> None:
        """What an op has assumed is forgotten if it turns out to be unsupported."""
        b = self.builder
        facts, margins = b.facts.copy(), b.margins.copy()
        try:
            self.tensors |= self._lower(node)
        except Error as reason:
            self.left[node], b.facts, b.margins = str(reason), facts, margins

    def _lower(self, node: Node) -> dict[Value, Operand]:
        b = self.builder
        tensors = [it for it in (*node.operands, *node.results) if it.is_tensor]
        devices = {it.example.device for it in tensors if it.node.kind is not Kind.CONSTANT}
        require(devices <= {self.device}, "it is on another device")
        require(node.name in RULES, "detfuse has no such op")
        require(list(node.mutated) in ([], [0]) and node.results, "it writes into another tensor")
        b.graph.set_source(node.source or node.name)
        first = node.results[0].example
        b.result, b.on_cpu = first.dtype, first.device.type == "cpu"
        b.new_count = lambda: self._count(node.results[0])
        try:
            operands = [self._widened(self._operand(it)) for it in node.operands]
            if node.mutated:  # It computes as it otherwise would, and then stores.
                b.result = promoted(*(it for it in operands if isinstance(it, Operand)))
            args, kwargs = node.arguments(operands)
            made = RULES[node.name](b, *args, **kwargs)
            if node.mutated:
                b.same(made.shape, operands[0].shape)
                made = b.cast(made, first.dtype)
        except Error:  # One may also be a ValueError.
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Unsupported("detfuse does not take these arguments") from error
        operands = made if isinstance(made, list) else [made] * len(node.results)
        results = {value: it for value, it in zip(node.results, operands, strict=True) if it}
        for value, operand in results.items():
            got = operand.dtype, tuple(map(b.example, operand.shape))
            require(got == (value.example.dtype, value.example.shape), "its result's type differs")
        require(
            self._used.intersection(node.results) <= results.keys(), "a result is not supported"
        )
        return results
