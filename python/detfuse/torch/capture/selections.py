"""Rows that a mask picks, pools and puts back, as a pyramid pooler does for each level.

How many there are depends on the data, which no plan can follow. So `out[i] = roi_align(map,
rois[i])` becomes `where(mask, roi_align(map, rois), out)`, and the compiler makes a chain of those
one kernel.
"""

import dataclasses
from typing import Any

import torch

from .nodes import Kind, Node, Trace, Value

POOLS = {
    *("torchvision.roi_align", "torchvision.roi_pool"),
    *("detfuse.roi_align", "detfuse.roi_align_rotated", "detfuse.roi_pool"),
}
CASTS = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous"}
# These keep all the indices of a `nonzero` of a vector.
RESHAPES = {"squeeze", "view", "reshape", "flatten", "unbind", "contiguous"}
PICKS = {"__getitem__", "index", "index_select"}


def _verb(node: Node) -> str:
    return node.verb if node.kind is Kind.OP and not node.excluded else ""


def _mask_of(index: object) -> Value | None:
    """The vector of bools whose true positions `index` lists, or which it is."""
    if (
        isinstance(index, tuple | list)
        and index
        and all(it in (..., slice(None)) for it in index[1:])
    ):
        return _mask_of(index[0])
    if not isinstance(index, Value) or not index.is_tensor or len(index.example.shape) != 1:
        return None
    if index.example.dtype == torch.bool:
        return index
    node = index.node
    while _verb(node) in RESHAPES or _takes_first_column(node):
        node = node.operands[0].node
    if _verb(node) not in ("nonzero", "where") or len(node.operands) != 1:
        return None
    mask = node.operands[0]
    return mask if mask.example.dtype == torch.bool and len(mask.example.shape) == 1 else None


def _takes_first_column(node: Node) -> bool:
    return _verb(node) == "__getitem__" and node.arguments()[0][1] == (slice(None), 0)


def _rest(node: Node) -> tuple[Any, ...]:
    """The index of an op that takes or puts rows, and then its other arguments."""
    args, kwargs = node.arguments()
    if kwargs or (node.verb in ("index_select", "index_copy") and args[1] != 0):
        return (None,)
    return args[2:] if node.verb in ("index_select", "index_copy") else args[1:]


def _chain(rows: Value, mask: Value) -> list[tuple[Node, int]]:
    """The ops from the picking of boxes to `rows`, each with the operand that carries them."""
    chain: list[tuple[Node, int]] = []
    node = rows.node
    while not node.mutated and _verb(node) and (node.verb in CASTS or node.name in POOLS):
        chain.insert(0, (node, int(node.name in POOLS)))
        node = node.operands[chain[0][1]].node
    picks = _verb(node) in PICKS and _mask_of(_rest(node)[0]) is mask
    picks = picks and node.operands[0].example.shape[:1] == mask.example.shape
    return [(node, 0), *chain] if picks and any(it.name in POOLS for it, _ in chain) else []


def _assignment(node: Node) -> tuple[Value, Value, list[tuple[Node, int]]] | None:
    """The base, the mask and the chain of the rows, if it puts back pooled ones."""
    if _verb(node) not in ("__setitem__", "index_put", "index_copy"):
        return None
    index, *rest = _rest(node)
    if len(rest) != 1 or not isinstance(rest[0], Value) or not rest[0].is_tensor:
        return None
    base, mask, rows = node.operands[0], _mask_of(index), rest[0]
    if not mask or base.example.shape != mask.example.shape + rows.example.shape[1:]:
        return None
    chain = _chain(rows, mask)
    return (base, mask, chain) if chain and base.example.dtype == rows.example.dtype else None


def positions(mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.where(mask)


def count_in_plans(trace: Trace) -> None:
    """Gives each `where` of one vector the name under which it has a rule."""
    for node in trace.nodes:
        if _verb(node) == "where" and node.arguments() == (tuple(node.operands[:1]), {}):
            if len(node.operands[0].example.shape) == 1:
                node.func = positions


def put_rows(base: torch.Tensor, mask: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return torch.where(mask.view(-1, 1, 1, 1), rows, base)


def pool_all_rows(trace: Trace) -> None:
    nodes: list[Node] = []
    replaced: dict[Value, Value] = {}
    widened: dict[Value, Value] = {}
    for node in trace.nodes:
        node.operands = [replaced.get(value, value) for value in node.operands]
        nodes.append(node)
        if not (found := _assignment(node)):
            continue
        base, mask, chain = found
        rows = widened[chain[0][0].results[0]] = chain[0][0].operands[0]
        for step, carrier in chain[1:]:
            copy = dataclasses.replace(step, operands=list(step.operands))
            copy.operands[carrier] = rows
            metas = [it.example for it in step.results]
            copy.results = [
                Value(copy, dataclasses.replace(it, shape=mask.example.shape + it.shape[1:]))
                for it in metas
            ]
            rows = widened[step.results[0]] = copy.results[0]
            nodes.append(copy)
        nodes.append(Node.call(Kind.OP, put_rows, (base, mask, rows), base.example, node.source))
        replaced.update(dict.fromkeys(node.results, nodes[-1].results[0]))
    # A check of the picked boxes' columns must not keep the picking alive.
    for node in nodes:
        if node.kind is Kind.SIZE and node.operands[0] in widened and node.arguments()[0][1] > 0:
            wide = widened[node.operands[0]]
            if nodes.index(wide.node) < nodes.index(node):
                node.operands = [wide]
    trace.nodes = nodes
    trace.outputs = [replaced.get(value, value) for value in trace.outputs]
    trace.written = {i: replaced.get(value, value) for i, value in trace.written.items()}
