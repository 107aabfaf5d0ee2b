"""The nodes of a trace that become one plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._arrays import Torch
from .capture.nodes import CHANNELS_LAST, Node, Value
from .options import Options
from .rules.builder import Builder, Dim, Extent, Unsupported
from .rules.lowering import Lowering
from .survey import Survey


class Part:
    """`order_of` gives the order in memory that is wanted of an input or output."""

    def __init__(
        self,
        nodes: list[Node],
        inputs: list[Value],
        outputs: list[Value],
        survey: Survey,
        order_of: Callable[[Value], Sequence[int]],
        options: Options,
    ) -> None:
        self.nodes, self.results, self.device = nodes, outputs, survey.device
        facts: dict[str, Dim] = {}
        while True:
            known = len(facts)
            b = self._build(Builder(facts, survey.numerics), inputs, survey, order_of)
            if len(facts) == known:
                break
        kept = [it.source or it.name for it in nodes if options.keeps_fp32(it.source)]
        self.model = options.compile(b.graph, self.device, kept)
        # A result that cannot be made channels-last for free is made as PyTorch makes it.
        self.orders = [
            CHANNELS_LAST if port.channels_last else value.example.order
            for value, port in zip(outputs, self.model.outputs, strict=True)
        ]

    def _build(
        self,
        b: Builder,
        inputs: list[Value],
        survey: Survey,
        order_of: Callable[[Value], Sequence[int]],
    ) -> Builder:
        self.operands = list(inputs)
        symbols: dict[Dim, Extent] = {}  # Extents that the survey found equal share one.

        def symbol(dim: Dim, example: int) -> Dim:
            if isinstance(dim, Extent) and dim not in symbols:
                symbols[dim] = b.symbol(f"s{len(symbols)}", example)
            return symbols.get(dim, dim)

        def outside(number: Value) -> Dim:
            """A number comes in as the extent of an empty tensor."""
            dim = survey.lowering.number(number)
            if isinstance(dim, Extent) and dim not in symbols:
                b.input(torch.uint8, [0, symbol(dim, number.example)])
                self.operands.append(number)
            return b.resolve(symbols.get(dim, dim))

        lowering = Lowering(b, outside)
        for value in inputs:
            shape = list(map(symbol, survey.lowering.shapes[value], value.example.shape))
            channels_last = order_of(value) == CHANNELS_LAST
            lowering.bind(value, b.input(value.example.dtype, shape, channels_last))
        for node in self.nodes:
            try:
                lowering.lower(node)
            except Unsupported as reason:
                raise Unsupported(f"{node.name} in {node.source}: {reason}") from reason
        for i, value in enumerate(self.results):
            b.graph.output(f"output{i}", lowering.tensors[value].id)
            if order_of(value) == CHANNELS_LAST:
                b.graph.prefer_channels_last(lowering.tensors[value].id)
        return b

    def run(self, operands: list[Any]) -> list[torch.Tensor]:
        library = Torch(self.device)
        tensors = [
            library.empty([0, it], "uint8", [0, 1]) if type(it) is int else it for it in operands
        ]
        return self.model._run(library, tensors, orders=self.orders)
