"""What a call must work out and check of sizes. It needs the roots alone for that, and so none of
the tensors inside a plan."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from . import costs, meter
from .capture.caches import as_key
from .capture.nodes import Kind, Node, Value, usually_fixed
from .rules.builder import Dim, Extent, symbols_of
from .rules.lowering import Lowering


def _from_roots(
    lowering: Lowering, kind: Kind, dims: list[Dim], combine: Callable[[list[int]], Any]
) -> Node:
    """A node whose result is `combine` of their values. A guard's must be true."""
    roots = {name: lowering.roots[name] for name in sorted(symbols_of(*dims))}
    axes = [(name, axis) for name, (_, axis) in roots.items()]

    def compute(*operands: Any) -> Any:
        sizes = {
            name: it if axis is None else it.size(axis)
            for it, (name, axis) in zip(operands, axes, strict=True)
        }
        return combine([it if isinstance(it, int) else it.evaluate(sizes) for it in dims])

    return Node.call(kind, compute, [value for value, _ in roots.values()], example=True)


def formula(lowering: Lowering, dim: Dim) -> Node:
    return _from_roots(lowering, Kind.NUMBER, [dim], operator.itemgetter(0))


def measurement(lowering: Lowering, size: Node) -> Node:
    """What takes the place of a node that asks a tensor for an extent."""
    node = formula(lowering, lowering.number(size.results[0]))
    node.results = size.results
    return node


def assumptions(lowering: Lowering) -> list[Node]:
    """Guards for all that the rules assumed. Each runs as soon as its own roots are there."""
    b = lowering.builder
    margins = [*map(b.resolve, dict.fromkeys(b.margins))]
    for name, dim in b.facts.items():
        margins += [Extent(name) - b.resolve(dim), b.resolve(dim) - Extent(name)]
    groups: dict[frozenset[Value], list[Dim]] = defaultdict(list)
    for margin in dict.fromkeys(it for it in margins if isinstance(it, Extent)):
        groups[frozenset(lowering.roots[name][0] for name in margin.symbols)].append(margin)
    return [_from_roots(lowering, Kind.GUARD, it, _none_negative) for it in groups.values()]


def meters(lowering: Lowering) -> list[Node]:
    """Nodes that count the multiply-adds of a call, if a meter is on."""
    groups: dict[frozenset[Value], list[tuple[Node, list[Dim]]]] = defaultdict(list)
    for node in (it for it in lowering.nodes if it.kind is Kind.OP and it.results):
        tensors = [it for it in (*node.operands, node.results[0]) if it.is_tensor]
        *shapes, result = (lowering.shape(it) or it.example.shape for it in tensors)
        for factors in costs.products(node.verb, node.arguments()[0], shapes, result):
            roots = frozenset(lowering.roots[it][0] for it in symbols_of(*factors))
            groups[roots].append((node, factors))
    return [_meter(lowering, it) for it in groups.values()]


def _meter(lowering: Lowering, terms: list[tuple[Node, list[Dim]]]) -> Node:
    dims = [*{dim: None for _, factors in terms for dim in factors}]
    left = lowering.left  # Partitioning adds to it.

    def add(values: list[int]) -> None:
        value = dict(zip(dims, values, strict=True))
        for node, factors in terms:
            meter.add(node, math.prod(map(value.__getitem__, factors)), node not in left)

    node = _from_roots(lowering, Kind.STATE, dims, lambda it: ([], functools.partial(add, it)))
    count, node.results = node.func, []
    node.func = lambda *roots: count(*roots) if meter.active() else ([], None)
    return node


def _none_negative(margins: list[int]) -> bool:
    return min(margins) >= 0


def pins(lowering: Lowering, guard: Node, at_first: bool = False) -> bool:
    """Whether a trace's own guard holds for one size of image alone, or one count of boxes. A size
    that a later op has fixed counts only `at_first`."""
    if guard.func in (operator.pos, as_key):  # The size's value was taken.
        return _varies(lowering, guard.operands[0], 0, at_first)
    # A test for 0 or 1, or of the batch against a list's length, has few outcomes.
    equal = guard.func is (operator.eq if guard.results[0].example else operator.ne)
    size, *others = guard.operands
    return (
        equal and not others and size.example not in (0, 1) and _varies(lowering, size, 1, at_first)
    )


def _varies(lowering: Lowering, number: Value, first_axis: int, at_first: bool) -> bool:
    if number.node.kind is not Kind.SIZE:
        return any(_varies(lowering, it, first_axis, at_first) for it in number.node.operands)
    tensor, axis = number.node.arguments()[0]
    fixed = axis < first_axis or axis in usually_fixed(len(tensor.example.shape))
    if at_first:
        return not fixed and isinstance(lowering.tensors[tensor].shape[axis], Extent)
    # What PyTorch computes, such as a product, tends to keep its operands' fixed extents.
    for operand in tensor.node.operands if tensor.node in lowering.left else ():
        fixed |= number.example in lowering.shape(operand)
    return not fixed and isinstance(lowering.number(number), Extent)
