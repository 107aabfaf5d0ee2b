"""Reaches the parts of a TorchScript module that cannot be compiled whole.

TorchScript runs them where no Python code sees it. So it is given a copy of the module's graph, in
which each call of a submodule, and each span of its own layers, goes through Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .capture.script import is_module, member, walk, with_defaults
from .script_bridge import Bridge
from .script_spans import Adopt, Carver, is_heavy

Route = Callable[[Any], Callable[..., Any] | None]


def _expand(bridge: Bridge, root: Any, route: Route) -> bool:
    """Replaces the calls of methods that have work for a plan, and tells whether there were any."""
    graph, found = bridge.graph, False
    for call in (it for it in walk(graph) if it.kind() == "prim::CallMethod"):
        if not is_module(module := member(call.inputsAt(0), root)):
            continue
        method, callee = module._c._get_method(call.s("name")), route(module)
        whole = method.inlined_graph  # Its nodes last only as long as it does.
        if not callee or not any(map(is_heavy, walk(whole))):
            continue
        graph.setInsertPoint(call)
        inputs, found = list(call.inputs()), True
        is_call = module is not root and call.s("name") == "forward"
        if is_call and bridge.can_call(whole):
            result = bridge.call(callee, inputs[1:], call.output().type())
        else:
            (result,) = graph.insertGraph(method.graph, inputs)
        call.output().replaceAllUsesWith(result)
        graph.setInsertPoint(graph.block())
        call.destroy()
    return found


def opened(module: Any, modules: Sequence[Any], route: Route, adopt: Adopt) -> Callable[..., Any]:
    """Stands for the module's `forward`. `modules` are all the model's. `route` gives what is to be
    called for a submodule, and `adopt` for a span."""
    method = module._c._get_method("forward")
    bridge, whole = Bridge(method.graph, modules), method.inlined_graph
    # After a fork, TorchScript may go on in another thread.
    if any(it.kind() == "prim::fork" for it in walk(whole)):
        return method
    while _expand(bridge, module, route):
        pass
    Carver(module, modules, adopt).carve(bridge)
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
