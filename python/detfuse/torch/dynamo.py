"""The back end of `torch.compile(model, backend="detfuse")`."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule

from .._reports import InvalidError, log
from .capture.nodes import name_of
from .dispatch import Dispatcher, Settings, needs_gradients
from .options import Options
from .report import describe
from .rules.table import HEAVY_OPS
from .specialisation import Failure

MAX_INSTANCES = 64  # Modules of one class share a graph, each with its own weights.


def _is_weight(example: Any) -> bool:
    return isinstance(example, torch.nn.Parameter) or hasattr(example, "_dynamo_static_input_type")


def _is_float(example: Any) -> bool:
    """With dynamic shapes, even a norm's epsilon comes as a tensor."""
    scalar = isinstance(example, torch.Tensor) and example.dim() == 0 and example.is_cpu
    return scalar and example.dtype == torch.float64


def _is_heavy(node: torch.fx.Node) -> bool:
    return node.op == "call_module" or callable(node.target) and name_of(node.target) in HEAVY_OPS


def _sizes_among(graph: torch.fx.Graph) -> dict[int, tuple[int, int]]:
    """The arguments that are an extent of another, each with that one and its axis."""
    examples = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    extents = {
        str(extent): (i, axis)
        for i, example in enumerate(examples)
        if isinstance(example, torch.Tensor)
        for axis, extent in enumerate(example.shape)
    }
    sizes = {i: str(it) for i, it in enumerate(examples) if isinstance(it, torch.SymInt)}
    return {i: extents[size] for i, size in sizes.items() if size in extents}


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` may hold `precision` and `simulate`, as for `optimize`."""
    if unknown := (options or {}).keys() - {"precision", "simulate"}:
        raise InvalidError(f"there is no option {min(unknown)!r}, only 'precision' and 'simulate'")
    settings, sizes = Settings(Options(**options or {})), _sizes_among(module.graph)
    if not any(map(_is_heavy, module.graph.nodes)):
        return module.forward
    _LazyGraphModule.force_recompile(module)  # Or its first call would change it.
    static = [i for i, example in enumerate(example_inputs) if _is_weight(example)]
    varying = sorted(set(range(len(example_inputs))) - {*static, *sizes})
    floats = {i for i in varying if _is_float(example_inputs[i])}
    dispatchers: OrderedDict[tuple[int, ...], Dispatcher] = OrderedDict()

    def run(weights: dict[int, torch.Tensor], *others: Any) -> Any:
        args = weights | dict(zip(varying, others, strict=True))
        args |= {i: args[tensor].shape[axis] for i, (tensor, axis) in sizes.items()}
        args |= {i: torch.tensor(args[i], dtype=torch.float64, device="cpu") for i in floats}
        return module.forward(*(args[i] for i in range(len(args))))

    def call(*args: Any) -> Any:
        key = tuple(id(args[i]) for i in static)
        fresh = key not in dispatchers
        if fresh:
            function = functools.partial(run, {i: args[i] for i in static})
            dispatchers[key] = Dispatcher(function, "a graph of torch.compile", settings)
        dispatcher = dispatchers[key]
        dispatchers.move_to_end(key)
        if len(dispatchers) > MAX_INSTANCES:
            dispatchers.popitem(last=False)
        if needs_gradients(args[i] for i in static):
            return module.forward(*args)
        result = dispatcher.dispatch(
            tuple(float(args[i]) if i in floats else args[i] for i in varying), {}
        )
        if fresh:
            _report(dispatcher)
        return result

    return call


def _report(dispatcher: Dispatcher) -> None:
    for specialisation in dispatcher.specialisations:
        log.info("compiled a graph: %s", "; ".join(describe(specialisation, False)))
    if dispatcher.verdict and not isinstance(dispatcher.verdict, Failure):  # That has its warning.
        log.warning("a graph of torch.compile is left to PyTorch: %s", dispatcher.verdict)
