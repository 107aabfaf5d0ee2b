"""Divides a trace between plans and PyTorch.

`detfuse_assign_stages` tells which plan holds which node. A light op that is inside none is
repeated by each plan that needs it, and PyTorch runs it only for its own needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .._native import assign_stages
from .capture.nodes import CHANNELS_LAST, Kind, Node, Trace, Value
from .options import Options
from .part import Part
from .rules.lowering import RULES
from .survey import Survey

HOST, LIGHT, HEAVY = range(3)


class Partition:
    def __init__(self, trace: Trace, survey: Survey) -> None:
        self._trace, self._survey = trace, survey
        self._nodes = [*map(self._for_python, survey.nodes), *survey.fact_guards()]
        self._makers = {value: node for node in self._nodes for value in node.results}
        places = dict(zip(self._nodes, assign_stages(self._vertices()), strict=True))
        self._stages = {node: stage for node, (stage, _) in places.items()}
        self.inside = {node for node, (_, inside) in places.items() if inside}
        outside = [node for node in self._nodes if node not in self.inside]
        self._read_by_python = {value for node in outside for value in node.operands}

    def _vertices(self) -> list[tuple[int, list[int]]]:
        numbers = {node: i for i, node in enumerate(self._nodes)}
        vertices = []
        for node in self._nodes:
            operands = [numbers[self._makers[value]] for value in node.operands]
            role = HOST if not self._lowers(node) else HEAVY if RULES[node.name].heavy else LIGHT
            vertices.append((role, operands))
        return vertices

    def _lowers(self, node: Node) -> bool:
        return node.kind is Kind.OP and node not in self._survey.left

    def _for_python(self, node: Node) -> Node:
        if node.kind is not Kind.SIZE:
            return node
        formula = self._survey.formula(self._survey.lowering.number(node.results[0]))
        formula.results = node.results
        return formula

    def _order_of(self, value: Value) -> Sequence[int]:
        """A map is channels-last between two plans, and elsewhere as eager code has it."""
        meta = value.example
        ours = value.node in self.inside and value not in self._read_by_python
        ours &= value not in self._trace.wanted()
        is_map = meta.order == (0, 1, 2, 3) and meta.dtype.is_floating_point
        return CHANNELS_LAST if ours and is_map else meta.order

    def steps(self, options: Options) -> list[Node | Part]:
        """Compiles the plans, and gives them in their order among the nodes that PyTorch runs."""
        in_python: set[Node] = set()
        exports: dict[int, dict[Value, None]] = defaultdict(dict)

        def need(values: Iterable[Value]) -> None:
            pending = list(values)
            while pending:
                node = self._makers[value := pending.pop(0)]
                if node in self.inside:
                    exports[self._stages[node]][value] = None
                elif node not in in_python:
                    in_python.add(node)
                    pending += node.operands

        always = [node for node in self._nodes if node.kind is Kind.GUARD]
        in_python.update(always)
        need([*self._trace.wanted(), *(value for node in always for value in node.operands)])
        parts: dict[int, Part] = {}
        for stage in range(max(self._stages.values(), default=0), -1, -1):
            if outputs := list(exports[stage]):
                nodes, inputs = self._gather(stage, outputs)
                parts[stage] = Part(nodes, inputs, outputs, self._survey, self._order_of, options)
                need(parts[stage].operands)
        runs = [node for node in self._nodes if node in in_python and node.kind is not Kind.INPUT]
        timed: list[tuple[int, Node | Part]] = [(2 * self._stages[it], it) for it in runs]
        timed += [(2 * stage + 1, part) for stage, part in parts.items()]
        return [step for _, step in sorted(timed, key=lambda it: it[0])]

    def _gather(self, stage: int, outputs: list[Value]) -> tuple[list[Node], list[Value]]:
        """The nodes of a stage's plan, and the tensors that it takes."""
        needed, nodes, inputs = set(outputs), list[Node](), list[Value]()
        for node in reversed(self._nodes):
            results = [value for value in node.results if value in needed and value.is_tensor]
            if (
                results
                and self._lowers(node)
                and (node not in self.inside or self._stages[node] == stage)
            ):
                nodes.append(node)
                needed.update(node.operands)
            elif node.kind is not Kind.CONSTANT:
                inputs += reversed(results)
        return nodes[::-1], inputs[::-1]
