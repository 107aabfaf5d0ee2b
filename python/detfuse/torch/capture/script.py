"""Traces TorchScript, as the Python source that PyTorch prints for it when it saves a file."""

import __future__

import collections
import functools
import operator
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._reports import log
from . import script_ops
from .equivalents import Equivalents, outside
from .sandbox import Sandbox
from .shadows import WRITES, View, current

Call = Callable[..., Any]

CONTAINERS = "ModuleDict", "ModuleList"
UNFOLLOWED = 'a trace cannot follow its TorchScript, as the logger "detfuse" tells at DEBUG'


def is_module_class(kind: type) -> bool:
    return issubclass(kind, getattr(torch.jit, "ScriptModule", ()))


def is_module(item: Any) -> bool:
    return is_module_class(type(item))


def is_container(module: Any) -> bool:
    return is_module(module) and getattr(module, "original_name", "") in CONTAINERS


def called_for(module: Any) -> Any:
    """Only TorchScript may call a submodule of one that was traced. This is what it calls."""
    inner = type(module) is getattr(torch.jit, "TracedModule", None)
    return module._actual_script_module if inner else module


def has_scripted_forward(module: Any) -> bool:
    """A subclass of `ScriptModule`, or a patch, may leave it to Python."""
    return is_module(module) and type(called_for(module).forward) is torch._C.ScriptMethod


def is_function(item: Any) -> bool:
    return type(item) is getattr(torch._C, "ScriptFunction", None)


def walk(block: Any) -> list[Any]:
    """The nodes of a graph, with those inside its branches and loops."""
    nodes = []
    for node in block.nodes():
        nodes += [node, *(it for inner in node.blocks() for it in walk(inner))]
    return nodes


def member(value: Any, root: Any) -> Any:
    """What a value in a graph of the module `root` holds, if that is known to be one of its
    modules or tensors."""
    node = value.node()
    if node.kind() == "prim::Param":
        return root if value.type() == root._c._type() else None
    if node.kind() != "prim::GetAttr":
        return value.toIValue() if value.type().kind() == "TensorType" else None
    if not is_module(owner := member(node.input(), root)):
        return None
    if (name := node.s("name")) in owner._modules:
        return owner._modules[name]
    return owner._c.getattr(name) if value.type().kind() == "TensorType" else None


def with_defaults(schema: Any, skipped: int, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments after the first `skipped`, all by position."""
    rest = schema.arguments[skipped + len(args) :]
    missing = [it.name for it in rest if it.name not in kwargs and not it.has_default_value()]
    if wrong := missing or kwargs.keys() - {it.name for it in rest}:
        raise RuntimeError(f"{schema.name} lacks, or does not take, the argument {min(wrong)}")
    return [*args, *(kwargs.get(it.name, it.default_value) for it in rest)]


def _rename(graph: Any, old: str, new: str) -> None:
    for node in (it for it in walk(graph) if it.kind() == old):
        made = graph.create(new, list(node.inputs()), 1).insertBefore(node)
        made.s_("name", node.s("name")).output().copyMetadata(node.output())
        node.replaceAllUsesWith(made)
        node.destroy()


def _named_tuple(value: Any) -> type:
    """Only the text of its node names the fields: `%x : NamedTuple(field : type, ...) = ...`."""
    fields = str(value.node()).partition(" = ")[0].partition("(")[2].rpartition(")")[0]
    while "(" in fields:
        fields = re.sub(r"\([^()]*\)", "", fields)
    name = value.type().annotation_str.rpartition(".")[2]
    return collections.namedtuple(name, re.findall(r"(\w+) ?:", fields))


def _as_python(graph: Any) -> tuple[Call, list[Any], dict[str, type]]:
    """The function, the constants that it takes after its own arguments, and its named tuples."""
    graph = graph.copy()
    # Functions are inlined. Calls of modules stay, so that each op is known by its module's path.
    _rename(graph, "prim::CallMethod", "detfuse::call")
    torch._C._jit_pass_inline(graph)
    _rename(graph, "detfuse::call", "prim::CallMethod")
    constants, tuples = [], {}
    for node in walk(graph):
        kind: Any = node.output().type() if node.outputsSize() == 1 else None
        if node.kind() == "prim::TupleConstruct" and kind.annotation_str.startswith("__torch__"):
            tuples[kind.annotation_str] = _named_tuple(node.output())
        elif node.kind() == "prim::Constant" and node.hasAttribute("value"):
            if node.kindOf("value") in ("t", "ival") and "__torch__" not in kind.annotation_str:
                constants.append(node.output().toIValue())
                node.output().replaceAllUsesWith(graph.addInput().setType(kind))
                node.destroy()
    source: Any = torch._C._create_function_from_graph("function", graph).code
    scope = script_ops.SCOPE | {"__name__": __name__, "__torch__": script_ops.classes(tuples)}
    flags = __future__.annotations.compiler_flag
    exec(compile(source, "<TorchScript>", "exec", flags, dont_inherit=True), scope)
    return scope["function"], constants, tuples


def _contents(module: Any, name: str) -> Any:
    """Each read of a list, a dict or an object gives a new one."""

    def frozen(item: Any) -> Any:
        if torch.jit._state._get_script_class(type(item)):
            return type(item), frozen(vars(item))
        item = [*item.items()] if type(item) is dict else item
        return tuple(map(frozen, item)) if isinstance(item, list | tuple) else item

    return frozen(module.getattr(name))


class Scripts:
    """Those of one trace. Ops are put down to a module while `inside` it."""

    def __init__(
        self,
        sandbox: Sandbox,
        checker: Equivalents,
        inside: Callable[[Any], AbstractContextManager[None]],
    ) -> None:
        self._sandbox, self._checker, self._inside = sandbox, checker, inside
        self._functions: dict[Any, tuple[Call, list[Any], dict[str, type]]] = {}
        self._attributes: dict[tuple[int, str], Any] = {}  # The first copy of each.

    def module(self, module: Any, call_module: Call) -> Any:
        """What Python code gets for a module."""
        scripts, read = self, self._sandbox.guards.read

        class Module(View):
            def __getattribute__(self, name: str) -> Any:
                if type(method := read(getattr, module, name, None)) is torch._C.ScriptMethod:
                    return functools.partial(scripts.call, method, module)
                return super().__getattribute__(name)

        view: Any = Module(module, lambda *args, **kwargs: call_module(view, *args, **kwargs))
        return view

    def call(self, function: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for a function, or for a method of `module`."""

        def traced(*args: Any, **kwargs: Any) -> Any:
            before = len([*self._sandbox.writes()])
            try:
                result = script_ops.unboxed(self._run(function, module, *args, **kwargs))
            except Exception:
                log.debug("tracing TorchScript raised", exc_info=True)
                self._sandbox.refuse(UNFOLLOWED)
            # Its lists and dicts are only copies, so it can have no cache.
            if len([*self._sandbox.writes()]) != before:
                self._sandbox.refuse(WRITES)
            return result

        return self._checker.run("its TorchScript", function, traced, (args, kwargs))

    def _run(self, function: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = [] if module is None else [_Object(self, module)]
        graph = function.graph
        if graph not in self._functions:
            self._functions[graph] = _as_python(graph)
        python, constants, tuples = self._functions[graph]
        self._sandbox.originals |= {id(it): it for it in tuples.values()}
        self._sandbox.guards.objects |= {id(it): it for it in tuples.values()}
        copies = [*map(_constant, outside(self._sandbox, constants))]
        given = map(self._argument, with_defaults(function.schema, len(owner), args, kwargs))
        with self._inside(module):
            result = python(*owner, *given, *copies)
        with torch._C.DisableTorchFunction():
            if any(it._version for it in copies if isinstance(it, torch.Tensor)):
                self._sandbox.refuse(WRITES)
        return result

    def _argument(self, item: Any) -> Any:
        original = self._sandbox.originals.get(id(item))
        return _Object(self, original) if is_module(original) else item

    def attribute(self, module: Any, name: str) -> Any:
        native, guards = module._c, self._sandbox.guards
        if native._has_method(name):
            return functools.partial(self._run, native._get_method(name), module)
        if name in module._modules:
            return _Object(self, guards.read(operator.getitem, module._modules, name))
        try:
            guards.read(_contents, native, name)
        except RuntimeError:
            self._sandbox.refuse(f"its {name} is of a class that only TorchScript knows")
        value = self._attributes.setdefault((id(module), name), native.getattr(name))
        if isinstance(value, torch.Tensor):
            guards.weights.allow_holder(value)
        return self._sandbox.shadow(value)


def _constant(item: Any) -> Any:
    with torch._C.DisableTorchFunction():
        boxed = isinstance(item, torch.Tensor) and (item.dim(), item.dtype) == (0, torch.int64)
        return script_ops.Boxed(item.item()) if boxed and item.is_cpu else item


class _Object:
    """What TorchScript gets for a module."""

    def __init__(self, scripts: Scripts, module: Any) -> None:
        object.__setattr__(self, "find", functools.partial(scripts.attribute, module))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)

    def __setattr__(self, name: str, value: Any) -> None:
        current.sandbox.refuse(WRITES)
