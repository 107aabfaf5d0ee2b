"""Cuts the layers that a TorchScript graph runs itself into spans. A frozen graph runs them all.

A layer is a heavy op. A span is the nodes from one layer to another, as a function. One that cannot
be compiled is cut again, where its layers lie farthest apart.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .capture.script import is_module, member, walk
from .rules.table import HEAVY_OPS
from .script_bridge import NEW_CONTAINERS, Bridge

WIDE_GAP = 16  # So many nodes between two layers are more than a norm and an activation.


class Span(NamedTuple):
    function: Any
    layers: range  # Their numbers in the module, from 1.
    weights: int  # Those of its layer, if it is nothing else.
    cut: Callable[[], Callable[..., Any]]  # Gives what stands for it and calls narrower ones.


Adopt = Callable[[Span], Callable[..., Any]]  # Gives what is to be called for a span.


def is_heavy(node: Any) -> bool:
    """A conv that has no rule is one too, so that the share does not pass over it."""
    return node.kind().replace("::", ".") in HEAVY_OPS or "conv" in node.kind()


def _nested(nodes: Iterable[Any]) -> list[Any]:
    return [it for node in nodes for it in (node, *itertools.chain(*map(walk, node.blocks())))]


def _is_in_loop(node: Any) -> bool:
    outer = node.owningBlock().owningNode()
    return bool(outer) and (outer.kind() == "prim::Loop" or _is_in_loop(outer))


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


def _outline(nodes: list[Any], is_fixed: Callable[[Any], bool]) -> tuple[Any, list[Any], list[Any]]:
    """A graph of their copies, the values that it takes, and those that its tuple stands for.
    It repeats the earlier nodes that are fixed."""
    graph: Any = torch._C.Graph()
    inputs, copies = list[Any](), dict[Any, Any]()

    def add(node: Any) -> None:
        made = graph.insertNode(graph.createClone(node, copy_of))
        copies.update(zip(node.outputs(), made.outputs(), strict=True))

    def copy_of(value: Any) -> Any:
        if value not in copies and is_fixed(value.node()):
            add(value.node())
        elif value not in copies:
            inputs.append(value)
            copies[value] = graph.addInput().setType(value.type())
        return copies[value]

    for node in nodes:
        add(node)
    made = (it for node in nodes if not is_fixed(node) for it in node.outputs())
    outputs = [it for it in made if any(nodes[-1].isBefore(use.user) for use in it.uses())]
    packed = graph.insertNode(graph.create("prim::TupleConstruct", [*map(copy_of, outputs)]))
    graph.registerOutput(packed.output().setType(torch._C.TupleType([it.type() for it in outputs])))
    return graph, inputs, outputs


def _parts(nodes: list[Any], places: list[int]) -> list[list[Any]]:
    """`places` are those of the nodes that are layers or hold some."""
    if len(places) == 1:
        return [[*it.nodes()] for it in nodes[places[0]].blocks()]
    gaps = {b: len(_nested(nodes[a : b + 1])) for a, b in itertools.pairwise(places)}
    wide = [it for it, width in gaps.items() if width >= max(WIDE_GAP, max(gaps.values()) / 2)]
    cuts = [0, *(wide or [places[len(places) // 2]]), len(nodes)]
    return [nodes[a:b] for a, b in itertools.pairwise(cuts)]


class Carver:
    """For the graph of one module, and those of its spans."""

    def __init__(self, root: Any, modules: Sequence[Any], adopt: Adopt) -> None:
        self._root, self._modules, self._adopt = root, modules, adopt
        whole = root._c._get_method("forward").inlined_graph
        self._assigned = {it.s("name") for it in walk(whole) if it.kind() == "prim::SetAttr"}

    def carve(self, bridge: Bridge) -> None:
        """Makes the widest spans."""
        self._carve(bridge, [*bridge.graph.nodes()], 1, whole=True)

    def _cut(self, function: Any, first: int) -> Callable[..., Any]:
        bridge = Bridge(function.graph, self._modules)
        self._carve(bridge, [*bridge.graph.nodes()], first, whole=False)
        return bridge.function() if bridge.callees else function

    def _weights(self, node: Any) -> int:
        operands = (member(it, self._root) for it in node.inputs())
        return sum(it.numel() for it in operands if torch.is_tensor(it) and it.dim() > 1)

    def _count_layers(self, nodes: list[Any]) -> int:
        """A product of two results in a loop may well be too small to pay for a call."""
        heavy = filter(is_heavy, _nested(nodes))
        return sum(self._weights(it) > 0 or not _is_in_loop(it) for it in heavy)

    def _is_fixed(self, node: Any) -> bool:
        """Whether it gives the same wherever it stands in the graph."""
        if node.kind() == "prim::GetAttr":
            source = node.input().node()
            steady = source.kind() == "prim::Param" or self._is_fixed(source)
            plain = "__torch__" not in node.output().type().annotation_str
            known = is_module(member(node.input() if plain else node.output(), self._root))
            return steady and known and node.s("name") not in self._assigned
        if node.kind() == "prim::ListConstruct":  # As a file holds strides.
            readers = (use.user for use in node.output().uses())
            constant = all(it.node().kind() == "prim::Constant" for it in node.inputs())
            return constant and all(map(is_heavy, readers))
        return node.kind() in ("prim::Constant", "prim::Uninitialized")

    def _carve(self, bridge: Bridge, nodes: list[Any], first: int, whole: bool) -> None:
        places = [i for i, node in enumerate(nodes) if self._count_layers([node])]
        if not places or whole and self._replace(bridge, nodes[places[0] : places[-1] + 1], first):
            return
        for part in _parts(nodes, places):
            start, first = first, first + self._count_layers(part)
            self._carve(bridge, part, start, whole=True)

    def _replace(self, bridge: Bridge, nodes: list[Any], first: int) -> bool:
        """Puts a call of their span in their place, and tells whether Python can make that call."""
        if any(it.kind() == "prim::PythonOp" for it in _nested(nodes)):
            return False
        layers = range(first, first + self._count_layers(nodes))
        weights = self._weights(nodes[0]) if len(nodes) == 1 and is_heavy(nodes[0]) else 0
        graph, inputs, outputs = _outline(nodes := _with_own_containers(nodes), self._is_fixed)
        function = torch._C._create_function_from_graph("span", graph)
        if any(map(_may_be_unset, inputs + outputs)) or not bridge.can_call(function.inlined_graph):
            return False
        cut = functools.cache(functools.partial(self._cut, function, first))
        callee = self._adopt(Span(function, layers, weights, cut))
        spent = [it for it in nodes if not self._is_fixed(it)]
        bridge.graph.setInsertPoint(nodes[-1])
        packed = bridge.call(callee, inputs, graph.return_node().input().type())
        results = bridge.graph.insertNode(bridge.graph.create("prim::TupleUnpack", [packed], 0))
        for value in outputs:
            value.replaceAllUsesWith(results.addOutput().setType(value.type()))
        bridge.graph.setInsertPoint(bridge.graph.block())
        for node in reversed(spent):
            node.destroy()
        return True
