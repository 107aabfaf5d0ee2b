"""Describes a lowered trace to the compiler's `partition` pass, and compiles the parts."""

from . import size_guards
from .capture.nodes import CHANNELS_LAST, Kind, Node, Trace, Value
from .options import Options
from .program import Part
from .rules.builder import Dim, symbols_of
from .rules.lowering import Lowering
from .rules.table import HEAVY_OPS

HOST, LIGHT, HEAVY = range(3)


def _operators(lowering: Lowering) -> list[Node]:
    nodes = [it for it in lowering.nodes if it.kind not in (Kind.INPUT, Kind.CONSTANT)]
    nodes = [size_guards.measurement(lowering, it) if it.kind is Kind.SIZE else it for it in nodes]
    return nodes + size_guards.assumptions(lowering) + size_guards.meters(lowering)


def _roots_read(lowering: Lowering) -> set[Value]:
    """Those of the sizes that a plan may ask for."""
    nodes = filter(lowering.lowers, lowering.nodes)
    numbers = {value for node in nodes for value in node.operands if not value.is_tensor}
    dims = [lowering.number(it) for it in numbers]
    return {lowering.roots[name][0] for name in symbols_of(*dims)}


def partition(trace: Trace, lowering: Lowering, options: Options) -> list[Node | Part]:
    """The plans and the nodes that PyTorch runs, in their order. It adds to `lowering.left` the
    nodes that no part could hold."""
    b, nodes = lowering.builder, _operators(lowering)
    values = [value for node in lowering.nodes for value in node.results]
    numbers = {value: i for i, value in enumerate(values)}
    wanted = {*trace.wanted(), *_roots_read(lowering)}

    def tensor(value: Value) -> tuple[int, bool, bool]:
        operand = lowering.tensors.get(value)
        channels_last = value.is_tensor and value.example.order == CHANNELS_LAST
        return operand.id if operand else 0, channels_last, value in wanted

    def operator(node: Node) -> tuple[int, list[int], list[int]]:
        role = HOST if not lowering.lowers(node) else HEAVY if node.name in HEAVY_OPS else LIGHT
        results = [] if node.kind is Kind.GUARD else node.results
        return role, [numbers[it] for it in node.operands], [numbers[it] for it in results]

    facts = {name: b.resolve(dim) for name, dim in b.facts.items()}
    parts, places = b.graph.partition([*map(tensor, values)], [*map(operator, nodes)], facts)

    # Each level has PyTorch's nodes, then the sizes that they tell, and then a plan.
    steps: dict[Node | Part, tuple[int, int]] = {}
    for node, (level, on_host, reason) in zip(nodes, places, strict=True):
        if on_host:
            steps[node] = level, 0
        if reason:
            lowering.left[node] = reason
    seen = wanted.union(*(node.operands for node in steps))  # They keep eager code's strides.
    sizes: dict[Dim, Value] = {}

    def size(dim: Dim) -> Value:
        if dim not in sizes:
            node = size_guards.formula(lowering, dim)
            steps[node] = max(steps.get(it.node, (0, 0))[0] for it in node.operands), 1
            sizes[dim] = node.results[0]
        return sizes[dim]

    for graph, level, members, inputs, outputs, dims in parts:
        held = [nodes[i] for i in members]
        kept = [it.source or it.name for it in held if options.keeps_fp32(it.source)]
        model = options.compile(graph, lowering.device, kept)
        operands = [*(values[i] for i in inputs), *map(size, dims)]
        results = [values[i] for i in outputs]
        orders = [
            CHANNELS_LAST if port.channels_last and it not in seen else it.example.order
            for it, port in zip(results, model.outputs, strict=True)
        ]
        steps[Part(model, lowering.device, held, operands, results, orders)] = level, 2
    constants = [it.node for it in values if it.node.kind is Kind.CONSTANT and it in seen]
    return [*constants, *sorted(steps, key=steps.__getitem__)]
