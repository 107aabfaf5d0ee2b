"""Rows that a mask picks, pools and puts back, as a pyramid pooler does for each level.

How many there are depends on the data, which no plan can follow. So `out[i] = roi_align(map,
rois[i])` becomes `where(mask, roi_align(map, rois), out)`, and the compiler makes a chain of those
one kernel.
"""

import dataclasses

import torch

from .nodes import Kind, Node, Trace, Value

POOLS = {"torchvision.roi_align", "detfuse.roi_align"}
CASTS = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous"}
# These keep all the indices of a `nonzero` of a vector.
RESHAPES = {"squeeze", "view", "reshape", "flatten", "unbind", "contiguous"}


def _verb(node: Node) -> str:
    return node.verb if node.kind is Kind.OP else ""


def _mask_of(index: object) -> Value | None:
    """The vector of bools whose true positions `index` lists, or which it is."""
    if isinstance(index, tuple | list) and len(index) == 1:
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


def _chain(rows: Value, mask: Value) -> list[tuple[Node, int]]:
    """The ops from the picking of boxes to `rows`, each with the operand that carries them."""
    chain: list[tuple[Node, int]] = []
    node = rows.node
    while not node.mutated and (_verb(node) in CASTS or node.name in POOLS):
        chain.insert(0, (node, int(node.name in POOLS)))
        node = node.operands[chain[0][1]].node
    picks = _verb(node) == "__getitem__" and _mask_of(node.arguments()[0][1]) is mask
    return [(node, 0), *chain] if picks and any(it.name in POOLS for it, _ in chain) else []


def _assignment(node: Node) -> tuple[Value, Value, Value] | None:
    """The base, the mask and the rows."""
    if _verb(node) not in ("__setitem__", "index_put"):
        return None
    args, kwargs = node.arguments()
    if len(args) != 3 or kwargs or not isinstance(args[2], Value) or not args[2].is_tensor:
        return None
    base, mask, rows = args[0], _mask_of(args[1]), args[2]
    if not mask or base.example.shape != mask.example.shape + rows.example.shape[1:]:
        return None
    return (base, mask, rows) if base.example.dtype == rows.example.dtype else None


def put_rows(base: torch.Tensor, mask: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return torch.where(mask.view(-1, 1, 1, 1), rows, base)


def pool_all_rows(trace: Trace) -> None:
    nodes: list[Node] = []
    replaced: dict[Value, Value] = {}
    widened: dict[Value, Value] = {}
    for node in trace.nodes:
        node.operands = [replaced.get(value, value) for value in node.operands]
        nodes.append(node)
        found = _assignment(node)
        chain = _chain(found[2], found[1]) if found else []
        if (
            not found
            or not chain
            or chain[0][0].operands[0].example.shape[0] != found[1].example.shape[0]
        ):
            continue
        base, mask, _ = found
        rows = widened[chain[0][0].results[0]] = chain[0][0].operands[0]
        for step, carrier in chain[1:]:
            copy = dataclasses.replace(step, operands=list(step.operands))
            copy.operands[carrier] = rows
            meta = step.results[0].example
            rows = Value(copy, dataclasses.replace(meta, shape=mask.example.shape + meta.shape[1:]))
            copy.results, widened[step.results[0]] = [rows], rows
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
