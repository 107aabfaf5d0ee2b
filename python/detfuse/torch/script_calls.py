"""Reaches the submodules of a TorchScript module that cannot be compiled whole.

TorchScript calls them where no Python code sees it. So it is given a copy of the module's graph, in
which each such call goes through Python.
"""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch

from .capture.script import walk, with_defaults


class _Running(threading.local):
    callees: list[Any]


_running = _Running()


def _call(packed: Any) -> Any:
    return _running.callees[packed[0]](*packed[1:])


@functools.cache
def _python_call() -> Any:
    """A graph that hands its argument to `_call`."""
    torch.jit.ignore(_call)

    def call(packed: Any) -> Any:
        return _call(packed)

    return torch.jit.script(call).graph


def _receiver(value: Any, root: Any) -> Any:
    """The module that a value of the root's graph is, if that is known."""
    node = value.node()
    if node.kind() == "prim::Param":
        return root if value.offset() == 0 and value.type() == root._c._type() else None
    if node.kind() != "prim::GetAttr" or (owner := _receiver(node.input(), root)) is None:
        return None
    return owner._modules[node.s("name")] if node.s("name") in owner._modules else None


def _can_go_through_python(call: Any, module: Any) -> bool:
    """Python gets copies of lists and dicts, and has none of a saved file's classes."""
    values = [*call.inputs(), call.output()][1:]
    if call.s("name") != "forward" or any("__torch__" in it.type().annotation_str for it in values):
        return False
    inputs = list((graph := module._c._get_method("forward").inlined_graph).inputs())[1:]
    uses = (use for it in inputs if it.type().kind() != "TensorType" for use in it.uses())
    return graph and not any(it.offset == 0 and "!" in it.user.schema() for it in uses)


def _expand(graph: Any, root: Any, callees: list[Any]) -> bool:
    """Replaces the calls of modules' methods, and tells whether there were any."""
    calls = [it for it in walk(graph) if it.kind() == "prim::CallMethod"]
    found = [(it, _receiver(it.inputsAt(0), root)) for it in calls]
    for call, module in (found := [it for it in found if it[1] is not None]):
        graph.setInsertPoint(call)
        inputs = list(call.inputs())
        if module is not root and _can_go_through_python(call, module):
            items = [graph.insertConstant(len(callees)), *inputs[1:]]
            packed = graph.insertNode(graph.create("prim::TupleConstruct", items)).output()
            packed.setType(torch._C.TupleType([it.type() for it in items]))
            (result,) = graph.insertGraph(_python_call(), [packed])
            result.setType(call.output().type())
            callees.append(module)
        else:
            (result,) = graph.insertGraph(module._c._get_method(call.s("name")).graph, inputs)
        call.output().replaceAllUsesWith(result)
        graph.setInsertPoint(graph.block())
        call.destroy()
    return bool(found)


def opened(module: Any, through: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for the module's `forward`. `through` gets each submodule, and then its arguments."""
    method, children = module._c._get_method("forward"), list[Any]()
    graph = method.graph.copy()
    while _expand(graph, module, children):
        pass
    function = torch._C._create_function_from_graph("forward", graph)
    callees = [functools.partial(through, it) for it in children]
    members = [*module.modules()]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not children or not all(map(operator.is_, module.modules(), members)):
            return method(*args, **kwargs)
        outer, _running.callees = getattr(_running, "callees", []), callees
        try:
            return function(module._c, *with_defaults(method.schema, 1, args, kwargs))
        finally:
            _running.callees = outer

    return forward
