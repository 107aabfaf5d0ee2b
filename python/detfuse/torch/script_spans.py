"""Cuts a frozen TorchScript graph into spans, which take the place of the submodules that it lacks.

A layer is a heavy op whose weights are constants. A span is the nodes from one layer to another, as
a function. One that cannot be compiled is cut again, where its layers lie farthest apart.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .capture.script import walk
from .rules.table import HEAVY_OPS
from .script_bridge import NEW_CONTAINERS, Bridge, suits_python

WIDE_GAP = 16  # So many nodes between two layers are more than a norm and an activation.


class Span(NamedTuple):
    function: Any
    layers: range  # Their numbers in the module, from 1.
    weights: int


Adopt = Callable[[Span], Callable[..., Any]]  # Gives what is to be called for a span.


def is_heavy(node: Any) -> bool:
    return node.kind().replace("::", ".") in HEAVY_OPS


def _nested(nodes: Iterable[Any]) -> list[Any]:
    return [it for node in nodes for it in (node, *itertools.chain(*map(walk, node.blocks())))]


def _layers(nodes: Iterable[Any]) -> list[int]:
    """How many weights each has."""
    operands = (
        [it.toIValue() for it in node.inputs()] for node in filter(is_heavy, _nested(nodes))
    )
    counts = (
        sum(it.numel() for it in row if torch.is_tensor(it) and it.dim() > 1) for row in operands
    )
    return [*filter(None, counts)]


def _may_be_unset(value: Any) -> bool:
    """An early exit leaves values that Python cannot be given."""
    node = value.node()
    if node.kind() == "prim::If":
        return any(_may_be_unset([*it.outputs()][value.offset()]) for it in node.blocks())
    loop = node.owningBlock().owningNode() if node.kind() == "prim::Param" else node
    if loop and loop.kind() == "prim::Loop":
        return any(map(_may_be_unset, loop.inputs()))
    return bool(node.kind() == "prim::Uninitialized")


def _with_own_containers(nodes: list[Any]) -> list[Any]:
    """Adds the empty lists and dicts that are made before them, and that they are first to use."""
    earlier = itertools.takewhile(nodes[0].isAfter, nodes[0].owningBlock().nodes())
    empty = (it for it in earlier if it.kind() in NEW_CONTAINERS and not it.inputsSize())
    own = []
    for node in empty:
        users = [it.user for it in node.output().uses()]
        if not any(map(nodes[0].isAfter, users)) and not all(map(nodes[-1].isBefore, users)):
            own.append(node)
    return own + nodes


def _outline(nodes: list[Any]) -> tuple[Any, list[Any], list[Any]]:
    """A graph of their copies, the values that it takes, and those that its tuple stands for."""
    graph: Any = torch._C.Graph()
    inputs, copies = list[Any](), dict[Any, Any]()

    def add(node: Any) -> None:
        made = graph.insertNode(graph.createClone(node, copy_of))
        copies.update(zip(node.outputs(), made.outputs(), strict=True))

    def copy_of(value: Any) -> Any:
        if value not in copies and value.node().kind() in ("prim::Constant", "prim::Uninitialized"):
            add(value.node())
        elif value not in copies:
            inputs.append(value)
            copies[value] = graph.addInput().setType(value.type())
        return copies[value]

    for node in nodes:
        add(node)
    made = (it for node in nodes for it in node.outputs())
    outputs = [it for it in made if any(nodes[-1].isBefore(use.user) for use in it.uses())]
    packed = graph.insertNode(graph.create("prim::TupleConstruct", [*map(copy_of, outputs)]))
    graph.registerOutput(packed.output().setType(torch._C.TupleType([it.type() for it in outputs])))
    return graph, inputs, outputs


def _replace(bridge: Bridge, nodes: list[Any], first: int, adopt: Adopt) -> bool:
    """Puts a call of their span in their place, and tells whether Python can make that call."""
    after, layers = nodes[-1], _layers(nodes)
    graph, inputs, outputs = _outline(nodes := _with_own_containers(nodes))
    if any(map(_may_be_unset, inputs + outputs)) or not suits_python(graph, [*graph.inputs()]):
        return False
    function = torch._C._create_function_from_graph("span", graph)
    callee = adopt(Span(function, range(first, first + len(layers)), sum(layers)))
    bridge.graph.setInsertPoint(after)
    packed = bridge.call(callee, inputs, graph.return_node().input().type())
    results = bridge.graph.insertNode(bridge.graph.create("prim::TupleUnpack", [packed], 0))
    for value in outputs:
        value.replaceAllUsesWith(results.addOutput().setType(value.type()))
    bridge.graph.setInsertPoint(bridge.graph.block())
    for node in reversed(nodes):
        node.destroy()
    return True


def _parts(nodes: list[Any], places: list[int]) -> list[list[Any]]:
    """`places` are those of the nodes that are layers or hold some."""
    if len(places) == 1:
        return [[*it.nodes()] for it in nodes[places[0]].blocks()]
    gaps = {b: len(_nested(nodes[a + 1 : b])) for a, b in itertools.pairwise(places)}
    wide = [it for it, width in gaps.items() if width >= max(WIDE_GAP, max(gaps.values()) / 2)]
    cuts = [0, *(wide or [places[len(places) // 2]]), len(nodes)]
    return [nodes[a:b] for a, b in itertools.pairwise(cuts)]


def _carve(bridge: Bridge, nodes: list[Any], first: int, adopt: Adopt, whole: bool) -> None:
    places = [i for i, node in enumerate(nodes) if _layers([node])]
    if not places or whole and _replace(bridge, nodes[places[0] : places[-1] + 1], first, adopt):
        return
    for part in _parts(nodes, places):
        start, first = first, first + len(_layers(part))
        _carve(bridge, part, start, adopt, True)


def carve(bridge: Bridge, adopt: Adopt) -> None:
    """Makes the widest spans of a module's graph."""
    if _layers(bridge.graph.nodes()):
        torch._C._jit_pass_constant_propagation(bridge.graph)  # A file has strides as new lists.
        _carve(bridge, [*bridge.graph.nodes()], 1, adopt, True)


def cut(span: Span, adopt: Adopt) -> Callable[..., Any]:
    """Stands for a span, and calls narrower ones."""
    bridge = Bridge(span.function.graph)
    _carve(bridge, [*bridge.graph.nodes()], span.layers.start, adopt, False)
    return bridge.function() if bridge.callees else span.function
