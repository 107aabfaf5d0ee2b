"""Reaches the parts of a TorchScript module that cannot be compiled whole.

TorchScript runs them where no Python code sees it. So it is given a copy of the module's graph, in
which each call of a submodule, and each span of a frozen module, goes through Python.
"""

from collections.abc import Callable
from typing import Any

from .capture.script import walk, with_defaults
from .script_bridge import Bridge, suits_python
from .script_spans import Adopt, carve, is_heavy

Route = Callable[[Any], Callable[..., Any] | None]


def _receiver(value: Any, root: Any) -> Any:
    """The module that a value of the root's graph is, if that is known."""
    node = value.node()
    if node.kind() == "prim::Param":
        return root if value.offset() == 0 and value.type() == root._c._type() else None
    if node.kind() != "prim::GetAttr" or (owner := _receiver(node.input(), root)) is None:
        return None
    return owner._modules[node.s("name")] if node.s("name") in owner._modules else None


def _expand(bridge: Bridge, root: Any, route: Route) -> bool:
    """Replaces the calls of methods that have work for a plan, and tells whether there were any."""
    graph, found = bridge.graph, False
    for call in (it for it in walk(graph) if it.kind() == "prim::CallMethod"):
        if (module := _receiver(call.inputsAt(0), root)) is None:
            continue
        method, callee = module._c._get_method(call.s("name")), route(module)
        whole = method.inlined_graph  # Its nodes last only as long as it does.
        if not callee or not any(map(is_heavy, walk(whole))):
            continue
        graph.setInsertPoint(call)
        inputs, found = list(call.inputs()), True
        is_call = module is not root and call.s("name") == "forward"
        if is_call and suits_python(whole, [*whole.inputs()][1:]):
            result = bridge.call(callee, inputs[1:], call.output().type())
        else:
            (result,) = graph.insertGraph(method.graph, inputs)
        call.output().replaceAllUsesWith(result)
        graph.setInsertPoint(graph.block())
        call.destroy()
    return found


def opened(module: Any, route: Route, adopt: Adopt) -> Callable[..., Any]:
    """Stands for the module's `forward`. `route` gives what is to be called for a submodule, and
    `adopt` for a span."""
    method = module._c._get_method("forward")
    bridge, whole = Bridge(method.graph), method.inlined_graph
    # After a fork, TorchScript may go on in another thread.
    if any(it.kind() == "prim::fork" for it in walk(whole)):
        return method
    carve(bridge, adopt)
    while _expand(bridge, module, route):
        pass
    if not bridge.callees:
        return method
    function = bridge.function()
    owners = [it._modules._python_modules for it in module.modules()]
    children = [*map(dict, owners)]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if owners != children:
            return method(*args, **kwargs)
        return function(module._c, *with_defaults(method.schema, 1, args, kwargs))

    return forward
