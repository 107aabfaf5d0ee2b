"""Keeps a trace from guessing the order in memory of its results.

Strides do not tell where an axis of extent 1 lies, and a transposition may have moved it.
"""

import operator
from collections.abc import Iterator

import torch

from .nodes import Kind, Node, Trace

TRANSPOSES = {"T", "mT", "moveaxis", "movedim", "permute", "swapaxes", "swapdims", "t", "transpose"}
# The order of what these compute does not follow that of their operands.
CONTIGUOUS = set("bmm contiguous flatten layer_norm linear matmul reshape softmax".split())


def _moved_axes(node: Node) -> Iterator[int]:
    shape = node.operands[0].example.shape
    probe = torch.empty(list(range(2, len(shape) + 2)), device="meta")
    args, kwargs = node.arguments([probe, *(it.example for it in node.operands[1:])])
    moved = node.func(*args, **kwargs).shape
    return (i for i, extent in enumerate(shape) if extent == 1 and moved[i] != probe.size(i))


def guard_moved_axes(trace: Trace) -> None:
    """Each such axis that bears on a result's order must stay at 1."""
    reached = {value.base.node for value in trace.outputs}
    for node in reversed(list(trace.nodes)):
        if node not in reached or node.kind is not Kind.OP or node.verb in CONTIGUOUS:
            continue
        reached.update(value.node for value in node.operands)
        for axis in _moved_axes(node) if node.verb in TRANSPOSES else ():
            size = Node.call(Kind.SIZE, torch.Tensor.size, (node.operands[0], axis), 1)
            guard = Node.call(Kind.GUARD, operator.eq, (size.results[0], 1), True)
            trace.nodes += [size, guard]
