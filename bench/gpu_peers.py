"""The ways in which PyTorch can run a workload on a GPU, and their times."""

import operator
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from workloads import RoiHead, Workload

RUNS_IN_SAMPLE, SAMPLES = 10, 200  # As in `detfuse bench`.
MILLISECONDS = 200
Run = Callable[[], Any]


class ConvRelu(nn.Module):
    """cuDNN's fused conv, bias, residual and ReLU. On the CPU, for rehearsals, the same unfused."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        conv = self.conv
        if not x.is_cuda:
            return (conv(x) if residual is None else conv(x) + residual).relu()
        rest = conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        if residual is None:
            return torch.cudnn_convolution_relu(x, conv.weight, *rest)
        return torch.cudnn_convolution_add_relu(x, conv.weight, residual, 1, *rest)


def fuse_relus(module: nn.Module) -> nn.Module:
    """Puts a `ConvRelu` wherever one fits. Batch norm must have been folded."""
    if isinstance(module, nn.ModuleList) or not any(
        isinstance(child, nn.Conv2d) for child in module.children()
    ):
        for name, child in module.named_children():
            setattr(module, name, fuse_relus(child))
        return module
    traced = fx.symbolic_trace(module)

    def does(node: fx.Node, kind: type[nn.Module], *targets: object) -> bool:
        if node.op == "call_module":
            return isinstance(traced.get_submodule(node.target), kind)
        return node.target in targets

    for node in list(traced.graph.nodes):
        if does(node, nn.Identity):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
        elif does(node, nn.ReLU, "relu_", nn.functional.relu):
            last = node.args[0]
            conv, *residual = last.args if last.target is operator.add else [last]
            if not does(conv, nn.Conv2d) or len(conv.users) > 1:
                continue
            traced.add_submodule(conv.target, ConvRelu(traced.get_submodule(conv.target)))
            conv.args += tuple(residual)
            for gone in dict.fromkeys([node, last]):
                if gone is not conv:
                    gone.replace_all_uses_with(conv)
                    traced.graph.erase_node(gone)
    traced.recompile()
    return traced


KINDS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda module: module,
    "cuDNN fused": fuse_relus,
    "torch.compile": lambda module: torch.compile(module, dynamic=False),
}


def graphed(module: Callable[..., Any], inputs: list[Tensor]) -> Run:
    graph = torch.cuda.CUDAGraph()
    module(*inputs)  # cuDNN chooses its algorithms.
    with torch.cuda.graph(graph):
        results = module(*inputs)
    return lambda: (graph.replay(), results)[1]


def ways(
    workload: Workload, kind: str, device: str, dtype: torch.dtype
) -> Iterator[tuple[str, Run]]:
    """With plain launches, and then from a CUDA graph."""
    layout = torch.channels_last if dtype == torch.float16 else torch.contiguous_format
    module, inputs = workload.deployed(layout, device, dtype)
    if not isinstance(module, RoiHead):
        whole = KINDS[kind](module)
        yield kind, lambda: whole(*inputs)
        if device == "cuda":
            yield f"{kind}, graph", graphed(whole, inputs)
        return

    # The pooler waits for the number of boxes on each level, so only what follows has a graph.
    pool = KINDS[kind](module.pool) if kind == "torch.compile" else module.pool
    if len(module.layers) == 0:
        yield kind, lambda: pool(*inputs)
        return
    layers, pooled = KINDS[kind](module.layers), pool(*inputs).contiguous(memory_format=layout)
    yield kind, lambda: layers(pooled.copy_(pool(*inputs)))
    if device == "cuda":
        replay = graphed(layers, [pooled])
        yield f"{kind}, graph", lambda: (pooled.copy_(pool(*inputs)), replay())[1]


def microseconds(run: Run, cold: bool) -> float:
    """A median: back to back, or with each run after a fill of four times the L2 cache."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    words = torch.cuda.get_device_properties(0).L2_cache_size if cold else 0
    other, runs = (
        torch.empty(words, dtype=torch.int32, device="cuda"),
        1 if cold else RUNS_IN_SAMPLE,
    )
    samples: list[float] = []
    while len(samples) < SAMPLES and sum(samples) < MILLISECONDS:
        other.zero_()
        start.record()
        for _ in range(runs):
            run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return statistics.median(samples) * 1000 / runs
