"""Lowers a whole trace on trial, to learn what can be compiled and how each size comes about."""

import contextlib
import operator
from typing import Any

import torch

from .._reports import Error
from .capture.nodes import Kind, Node, Trace, Value, usually_fixed
from .rules.builder import SYMBOL, Builder, Dim, Extent, Unsupported, evaluate, require
from .rules.lowering import Lowering
from .rules.numerics import Numerics

VIEWED = "a result is a view, as it is in eager code"


def _live_nodes(trace: Trace) -> list[Node]:
    live = {value.node for value in trace.wanted()}
    for node in reversed(trace.nodes):
        if node in live or node.kind in (Kind.INPUT, Kind.GUARD):
            live.update([node, *(value.node for value in node.operands)])
    return [node for node in trace.nodes if node in live]


class Survey:
    """Its symbols are the sizes of the inputs and of what PyTorch computes: the roots."""

    def __init__(self, trace: Trace, device: torch.device, numerics: Numerics) -> None:
        self.nodes, self.device, self.numerics = _live_nodes(trace), device, numerics
        self.left: dict[Node, str] = {}  # What stays with PyTorch, and why.
        self.facts: dict[str, Dim] = {}
        values = (value for node in self.nodes for value in node.results)
        self._places = {value: i for i, value in enumerate(values)}
        self._roots: dict[str, tuple[Value, int | None]] = {}
        self._used = {*trace.wanted(), *(it for node in self.nodes for it in node.operands)}
        for value in trace.wanted():
            while value.node.views:
                self.left[value.node] = VIEWED
                value = value.node.operands[0]
        self.left |= {node: "it is excluded" for node in self.nodes if node.excluded}
        while True:
            known = len(self.facts)
            self._try_all()
            if len(self.facts) == known:
                break

    def _name(self, value: Value, axis: int | None) -> str:
        """They rise along the trace, so that no size comes to depend on a later one."""
        name = f"s{self._places[value]}{axis or 0:02}"
        self._roots[name] = value, axis
        return name

    def _try_all(self) -> None:
        b = Builder(self.facts, self.numerics, trial=True)

        def outside(value: Value) -> Dim:
            return b.resolve(b.symbol(self._name(value, None), value.example))

        self.lowering = Lowering(b, outside)
        for name, (value, axis) in self._roots.items():
            b.symbol(name, value.example if axis is None else value.example.shape[axis])
        for node in self.nodes:
            if node.kind is Kind.OP and node not in self.left:
                self._try(node)
            if node.kind is Kind.INPUT or node in self.left:
                for value in filter(lambda it: it.is_tensor, node.results):
                    self._add_root(value)

    def _try(self, node: Node) -> None:
        before, margins = dict(self.facts), self.lowering.builder.margins
        count = len(margins)
        tensors = [it for it in (*node.operands, *node.results) if it.is_tensor]
        devices = {it.example.device for it in tensors if it.node.kind is not Kind.CONSTANT}
        try:
            require(devices <= {self.device}, "it is on another device")
            self.lowering.lower(node)
            lowered = self.lowering.tensors.keys()
            require(self._used.intersection(node.results) <= lowered, "a result is not supported")
        except Unsupported as reason:
            self.left[node] = str(reason)
            self.facts.clear()
            self.facts.update(before)
            del margins[count:]

    def _add_root(self, value: Value) -> None:
        b, meta = self.lowering.builder, value.example
        shape = [b.symbol(self._name(value, i), size) for i, size in enumerate(meta.shape)]
        self.lowering.shapes[value] = [b.resolve(dim) for dim in shape]
        with contextlib.suppress(Unsupported, Error):
            self.lowering.bind(value, b.input(meta.dtype, shape))

    def formula(self, dim: Dim, kind: Kind = Kind.NUMBER) -> Node:
        """A node that computes `dim` from the roots, and so needs none of the tensors between."""
        names = sorted(set(SYMBOL.findall(str(dim))))
        axes = [self._roots[name][1] for name in names]

        def compute(*roots: Any) -> int:
            sizes = [
                it if axis is None else it.size(axis) for it, axis in zip(roots, axes, strict=True)
            ]
            return evaluate(dim, dict(zip(names, sizes, strict=True)))

        return Node.call(kind, compute, [self._roots[name][0] for name in names], None)

    def fact_guards(self) -> list[Node]:
        guards = [self.formula(Extent(name) - dim, Kind.GUARD) for name, dim in self.facts.items()]
        if margins := ",".join(map(str, dict.fromkeys(self.lowering.builder.margins))):
            guards.append(self.formula(Extent(f"min(0,{margins})"), Kind.GUARD))
        for guard in guards:
            guard.expected = 0
        return guards

    def pins(self, guard: Node) -> bool:
        """Whether it holds for one size of image alone, or for one count of boxes."""
        if guard.func is operator.pos:  # The size's value was taken.
            return self._varies(guard.operands[0], 0)
        # A test for 0 or 1, or of the batch against a list's length, has few outcomes.
        equal = guard.func is (operator.eq if guard.expected else operator.ne)
        size, *others = guard.operands
        return equal and not others and size.example not in (0, 1) and self._varies(size, 1)

    def _varies(self, number: Value, first_axis: int) -> bool:
        if number.node.kind is not Kind.SIZE:
            return any(self._varies(it, first_axis) for it in number.node.operands)
        tensor, axis = number.node.arguments()[0]
        fixed = axis < first_axis or axis in usually_fixed(len(tensor.example.shape))
        # What PyTorch computes, such as a product, tends to keep its operands' fixed extents.
        for operand in tensor.node.operands if tensor.node in self.left else ():
            fixed |= number.example in self.lowering.shapes.get(operand, ())
        return not fixed and isinstance(self.lowering.shapes[tensor][axis], Extent)
