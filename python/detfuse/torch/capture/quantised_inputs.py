"""Inputs that one of NNCF's quantisers has rounded before the call, outside the trace.

To the trace they are any floats, so a conv of one could not be in integers. It is therefore rounded
again, and a guard shows that this has changed nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gate import routed
from .nncf import quantize_range
from .nodes import Kind, Meta, Node, Trace, Value

LAYERS = {"F.conv2d", "F.linear", "torch.conv2d"}
SLACK = 2.0**-21  # A few roundings of the range's length.
SAMPLE = 512
LEAST_VALUES = 8  # Fewer would fit other quantisers too.


class _Range(NamedTuple):
    low: Tensor
    extent: Tensor
    levels: int

    def fits(self, x: Tensor) -> bool:
        return bool(((quantize_range(x, *self) - x).abs() <= SLACK * self.extent).all())


def _ranges(mode: Any, device: torch.device) -> Iterator[_Range]:
    """Those of the quantisers that have one for a whole tensor."""
    for _, hook in mode.hook_storage.named_hooks():
        if getattr(hook, "per_channel", True) or hook.levels > 256:
            continue
        if next(hook.parameters()).device == device:
            with routed(None):
                low, high = hook.quantize(torch.tensor([-1e30, 1e30], device=device))
            yield _Range(low, high - low, hook.levels)


def _is_zero(sum: Tensor) -> bool:
    return bool(sum == 0)


def _rounded(x: Value, found: _Range, source: str) -> tuple[list[Node], Value]:
    nodes: list[Node] = []

    def add(kind: Kind, func: Any, args: Sequence[Any], example: Any = x.example) -> Value:
        nodes.append(Node.call(kind, func, args, example, source))
        return nodes[-1].results[0]

    ends = [add(Kind.CONSTANT, it.clone(), (), Meta.of(it)) for it in found[:2]]
    rounded = add(Kind.OP, quantize_range, [x, *ends, found.levels])
    distance = add(Kind.OP, torch.abs, [add(Kind.OP, torch.sub, [rounded, x])])
    excess = add(Kind.OP, torch.sub, [distance, SLACK * float(found.extent)])
    total = add(Kind.OP, torch.sum, [add(Kind.OP, torch.relu, [excess])], Meta.of(found.low))
    add(Kind.GUARD, _is_zero, [total], True)
    return nodes, rounded


def round_again(trace: Trace, arguments: Sequence[Any], mode: Any) -> None:
    given = dict(zip(trace.inputs, arguments, strict=True))
    nodes: list[Node] = []
    rounded: dict[Value, Value] = {}
    ranges: list[_Range] | None = None
    for node in trace.nodes:
        layer = node.kind is Kind.OP and node.name in LAYERS and not node.excluded
        if layer and (x := node.operands[0]).base in given and x.example.dtype == torch.float32:
            values = given[x.base].flatten()
            sample = values[:: max(len(values) // SAMPLE, 1) | 1]
            if x not in rounded and len(sample.unique()) >= LEAST_VALUES:
                ranges = [*_ranges(mode, values.device)] if ranges is None else ranges
                if found := next(
                    (it for it in ranges if it.fits(sample) and it.fits(values)), None
                ):
                    more, rounded[x] = _rounded(x, found, node.source)
                    nodes += more
            node.operands[0] = rounded.get(x, x)
        nodes.append(node)
    trace.nodes = nodes
