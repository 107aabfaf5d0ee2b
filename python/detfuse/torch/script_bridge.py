"""Calls of Python functions, put into a TorchScript graph."""

import functools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .capture.script import walk

NEW_CONTAINERS = {
    *(f"aten::{it}" for it in "add chunk dict keys list size split unbind values".split()),
    *("prim::DictConstruct", "prim::ListConstruct", "prim::Uninitialized"),
}


class _Running(threading.local):
    callees: list[Any] = []
    optimises = True  # TorchScript's own setting, which holds again inside a callee.
    error: BaseException | None = None  # TorchScript would hand it on as another.


_running = _Running()


def _call(packed: Any) -> Any:
    try:
        with torch.jit._fuser.optimized_execution(_running.optimises):
            return _running.callees[packed[0]](*packed[1:])
    except BaseException as error:
        _running.error = error
        raise


@functools.cache
def _python_call() -> Any:
    """A graph that hands its argument to `_call`."""
    torch.jit.ignore(_call)

    def call(packed: Any) -> Any:
        return _call(packed)

    return torch.jit.script(call).graph


class Bridge:
    """Its `graph` is a copy, which may be changed. The callees may be given any of `modules`, as a
    traced graph hands on those that several others share."""

    def __init__(self, graph: Any, modules: Sequence[Any]) -> None:
        self.graph, self.callees = graph.copy(), list[Callable[..., Any]]()
        self._modules = {hash(it._c): it for it in modules}
        self._classes = {it._c._type().annotation_str for it in modules}

    def can_call(self, graph: Any) -> bool:
        """Whether Python can stand between this graph and its caller. It has none of a saved file's
        classes, other than modules."""
        given = (it.type().annotation_str for it in graph.inputs())
        returned = (it.type().annotation_str for it in graph.outputs())
        types = [*(it for it in given if it not in self._classes), *returned]
        return not any("__torch__" in it for it in types) and not _shares_containers(graph)

    def call(self, callee: Callable[..., Any], arguments: list[Any], kind: Any) -> Any:
        """Adds a call at the graph's point of insertion. It gives a value of the type `kind`."""
        items = [self.graph.insertConstant(len(self.callees)), *arguments]
        packed = self.graph.insertNode(self.graph.create("prim::TupleConstruct", items)).output()
        packed.setType(torch._C.TupleType([it.type() for it in items]))
        (result,) = self.graph.insertGraph(_python_call(), [packed])
        modules, native = self._modules, torch._C.ScriptModule
        self.callees.append(
            lambda *args: callee(
                *(modules.get(hash(it), it) if type(it) is native else it for it in args)
            )
        )
        return result.setType(kind)

    def function(self) -> Callable[..., Any]:
        function = torch._C._create_function_from_graph("forward", self.graph)

        def run(*args: Any) -> Any:
            outer = _running.callees, _running.optimises
            _running.callees = self.callees
            _running.optimises = torch._C._get_graph_executor_optimize()
            try:
                # It cannot see what a callee writes, and would reuse values from before the call.
                with torch.jit._fuser.optimized_execution(False):
                    return function(*args)
            except Exception as error:
                raise (_running.error or error) from None
            finally:
                (_running.callees, _running.optimises), _running.error = outer, None

        return run


def _containers(value: Any) -> int:
    """How many lists and dicts its type names."""
    return len(re.findall("List|Dict|Any", value.type().annotation_str))


def _origins(values: Iterable[Any]) -> Counter[Any]:
    """The values that their lists and dicts may come from, and how often each may occur."""
    found = Counter[Any]()
    for value in filter(_containers, values):
        if (node := value.node()).kind() == "prim::If":
            first, second = (_origins([[*it.outputs()][value.offset()]]) for it in node.blocks())
            found += first | second
        elif node.kind() in ("prim::TupleConstruct", "prim::TupleUnpack", "prim::unchecked_cast"):
            found += _origins(node.inputs())
        else:
            found[value] += 1
    return found


def _shares_containers(graph: Any) -> bool:
    """Whether it may change or keep a list or a dict that its caller can reach too. Python would
    get and give copies."""
    nodes, returned = walk(graph), _origins(graph.outputs())
    if not returned and not any(map(_containers, graph.inputs())):
        return False
    changed = _origins(it.inputsAt(0) for it in nodes if "!" in it.schema())
    keeping = (it for it in nodes if it.kind() in ("prim::SetAttr", "prim::CallMethod"))
    kept = _origins(value for it in keeping for value in it.inputs())
    return any(returned[it] + kept[it] > 1 for it in returned) or any(
        it.node().kind() not in NEW_CONTAINERS or _containers(it) > 1
        for it in returned + changed + kept
    )
