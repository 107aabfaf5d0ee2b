"""Reaches the submodules of a TorchScript module that cannot be compiled whole.

TorchScript calls them where no Python code sees it. So it is given a copy of the module's graph, in
which each such call goes through Python.
"""

import functools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .capture.script import walk, with_defaults
from .rules.table import HEAVY_OPS

Route = Callable[[Any], Callable[..., Any] | None]
NEW_CONTAINERS = {
    *(f"aten::{it}" for it in "add chunk dict keys list size split unbind values".split()),
    *("prim::DictConstruct", "prim::ListConstruct", "prim::Uninitialized"),
}


class _Running(threading.local):
    callees: list[Any]
    error: BaseException | None = None  # TorchScript would hand it on as another.


_running = _Running()


def _call(packed: Any) -> Any:
    try:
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


def _receiver(value: Any, root: Any) -> Any:
    """The module that a value of the root's graph is, if that is known."""
    node = value.node()
    if node.kind() == "prim::Param":
        return root if value.offset() == 0 and value.type() == root._c._type() else None
    if node.kind() != "prim::GetAttr" or (owner := _receiver(node.input(), root)) is None:
        return None
    return owner._modules[node.s("name")] if node.s("name") in owner._modules else None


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


def _suits_python(graph: Any, arguments: list[Any]) -> bool:
    """Python has none of a saved file's classes. It gets and gives copies of lists and dicts, so
    nothing may change or keep one that the caller can reach too."""
    if any("__torch__" in it.type().annotation_str for it in (*arguments, *graph.outputs())):
        return False
    nodes, returned = walk(graph), _origins(graph.outputs())
    if not returned and not any(map(_containers, arguments)):
        return True
    changed = _origins(it.inputsAt(0) for it in nodes if "!" in it.schema())
    keeping = (it for it in nodes if it.kind() in ("prim::SetAttr", "prim::CallMethod"))
    kept = _origins(value for it in keeping for value in it.inputs())
    return all(returned[it] + kept[it] == 1 for it in returned) and all(
        it.node().kind() in NEW_CONTAINERS and _containers(it) == 1
        for it in returned + changed + kept
    )


def _expand(graph: Any, root: Any, route: Route, callees: list[Any]) -> bool:
    """Replaces the calls of methods that have work for a plan, and tells whether there were any."""
    found = False
    for call in (it for it in walk(graph) if it.kind() == "prim::CallMethod"):
        if (module := _receiver(call.inputsAt(0), root)) is None:
            continue
        method, callee = module._c._get_method(call.s("name")), route(module)
        whole = method.inlined_graph  # Its nodes last only as long as it does.
        nodes = walk(whole)
        if not callee or HEAVY_OPS.isdisjoint(it.kind().replace("::", ".") for it in nodes):
            continue
        graph.setInsertPoint(call)
        inputs, found = list(call.inputs()), True
        is_call = module is not root and call.s("name") == "forward"
        if is_call and _suits_python(whole, [*whole.inputs()][1:]):
            items = [graph.insertConstant(len(callees)), *inputs[1:]]
            packed = graph.insertNode(graph.create("prim::TupleConstruct", items)).output()
            packed.setType(torch._C.TupleType([it.type() for it in items]))
            (result,) = graph.insertGraph(_python_call(), [packed])
            result.setType(call.output().type())
            callees.append(callee)
        else:
            (result,) = graph.insertGraph(method.graph, inputs)
        call.output().replaceAllUsesWith(result)
        graph.setInsertPoint(graph.block())
        call.destroy()
    return found


def opened(module: Any, route: Route) -> Callable[..., Any]:
    """Stands for the module's `forward`. `route` gives what is to be called for a submodule."""
    method, callees = module._c._get_method("forward"), list[Any]()
    graph, whole = method.graph.copy(), method.inlined_graph
    # After a fork, TorchScript may go on in another thread.
    forks = any(it.kind() == "prim::fork" for it in walk(whole))
    while not forks and _expand(graph, module, route, callees):
        pass
    if not callees:
        return method
    function = torch._C._create_function_from_graph("forward", graph)
    owners = [it._modules._python_modules for it in module.modules()]
    children = [*map(dict, owners)]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if owners != children:
            return method(*args, **kwargs)
        outer, _running.callees = getattr(_running, "callees", []), callees
        try:
            return function(module._c, *with_defaults(method.schema, 1, args, kwargs))
        except Exception as error:
            raise (_running.error or error) from None
        finally:
            _running.callees, _running.error = outer, None

    return forward
