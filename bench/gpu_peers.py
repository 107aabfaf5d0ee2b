"""The ways in which PyTorch can run a workload on a GPU, and their times.

`gpu.py` runs this as a process, which prints a line of JSON for each figure.
"""

import argparse
import functools
import json
import operator
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, fx, nn
from workloads import RoiHead, Workload

RUNS_IN_SAMPLE, SAMPLES = 10, 200  # As in `detfuse bench`.
MILLISECONDS = 200
COMPILED, SHAPES = "torch.compile", "conv shapes"
EXPECTED = "expected.pt"  # In a workload's folder.
Run = Callable[[], Any]


@dataclass
class Mode:
    flags: list[str]  # The command's.
    dtype: torch.dtype
    tolerance: float


MODES = {
    "fp16": Mode(["--precision=fp16", "--native-edges"], torch.float16, 1e-2),
    "fp32": Mode([], torch.float32, 1e-4),
}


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
    COMPILED: lambda module: torch.compile(module, dynamic=False),
}


def graphed(module: Callable[..., Any], inputs: list[Tensor]) -> Run:
    graph = torch.cuda.CUDAGraph()
    module(*inputs)  # cuDNN chooses its algorithms.
    with torch.cuda.graph(graph):
        results = module(*inputs)
    return lambda: (graph.replay(), results)[1]


def layout_for(dtype: torch.dtype) -> torch.memory_format:
    return torch.channels_last if dtype == torch.float16 else torch.contiguous_format


def ways(
    workload: Workload, kind: str, device: str, dtype: torch.dtype
) -> Iterator[tuple[str, Run]]:
    """With plain launches, and then from a CUDA graph."""
    layout = layout_for(dtype)
    module, inputs = workload.deployed(layout, device, dtype)
    if not isinstance(module, RoiHead):
        whole = KINDS[kind](module)
        yield kind, lambda: whole(*inputs)
        if device == "cuda":
            yield f"{kind}, graph", graphed(whole, inputs)
        return

    # The pooler waits for the number of boxes on each level, so only what follows has a graph.
    pool = KINDS[kind](module.pool) if kind == COMPILED else module.pool
    if len(module.layers) == 0:
        yield kind, lambda: pool(*inputs)
        return
    layers, pooled = KINDS[kind](module.layers), pool(*inputs).contiguous(memory_format=layout)
    yield kind, lambda: layers(pooled.copy_(pool(*inputs)))
    if device == "cuda":
        replay = graphed(layers, [pooled])
        yield f"{kind}, graph", lambda: (pooled.copy_(pool(*inputs)), replay())[1]


def conv_shapes(
    workload: Workload, device: str, dtype: torch.dtype
) -> Iterator[tuple[dict[str, Any], Run]]:
    """Each different conv, with no bias, as `RUNS_IN_SAMPLE` runs in a graph. So are candidates."""
    module, inputs = workload.deployed(layout_for(dtype), device, dtype)
    found: dict[str, tuple[Any, Tensor]] = {}

    def note(conv: Any, args: tuple[Tensor]) -> None:
        window = {it: getattr(conv, it) for it in ("stride", "padding", "dilation", "groups")}
        shape = {"op": type(conv).__name__, "map": args[0].shape, "filter": conv.weight.shape}
        found[json.dumps(shape | window)] = conv, args[0]

    convs = [it for it in module.modules() if isinstance(it, nn.Conv2d | nn.ConvTranspose2d)]
    for conv in convs:
        conv.register_forward_pre_hook(note)
    module(*inputs)

    def repeated(conv: Any, x: Tensor) -> None:
        for _ in range(RUNS_IN_SAMPLE):
            conv.forward(x)

    for shape, (conv, x) in found.items():
        conv.bias = None
        run = functools.partial(repeated, conv, x.contiguous(memory_format=layout_for(dtype)))
        yield json.loads(shape), graphed(run, []) if device == "cuda" else run


def microseconds(run: Run, cold: bool) -> float:
    """A median: back to back, or with each run after a fill of four times the L2 cache."""
    if not torch.cuda.is_available():  # A rehearsal.
        began = time.perf_counter()
        run()
        return (time.perf_counter() - began) * 1e6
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


def figures(
    workload: Workload, kind: str, expected: list[Tensor], device: str, options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Raises if a result is wrong."""
    mode, caches = MODES[options.precision], [] if options.untimed else [False, True]
    dtype = mode.dtype if device == "cuda" else torch.float32  # The CPU has few fp16 kernels.
    if kind == SHAPES:
        for shape, run in conv_shapes(workload, device, dtype):
            spent = None if options.untimed else microseconds(run, False) / RUNS_IN_SAMPLE
            yield {"way": kind, **shape, "measured_us": spent}
        return
    for way, run in ways(workload, kind, device, dtype):
        results = run()
        for got, y in zip(
            results if isinstance(results, tuple) else [results], expected, strict=True
        ):
            # torchvision rounds boxes to the maps' type, which moves them by half a pixel.
            if "boxes" not in workload.inputs or dtype == torch.float32:
                limit = 5 * mode.tolerance * y.abs().max().item()
                torch.testing.assert_close(got.float().cpu(), y, rtol=0, atol=limit)
        yield {"way": way, "times": [microseconds(run, cold) for cold in caches]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it has a folder for each workload")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--kind", choices=[*KINDS, SHAPES], action="append", required=True)
    parser.add_argument("--precision", choices=MODES, required=True)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--untimed", action="store_true")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not (options.small or options.untimed):
        sys.exit("PyTorch sees no GPU")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32 on both sides.
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    where += f", torch {torch.__version__}, torchvision {torchvision.__version__}"
    where += f", cuDNN {torch.backends.cudnn.version()}" * (device == "cuda")

    def tell(name: str, entry: dict[str, Any]) -> None:
        print("\n" + json.dumps({"workload": name, **entry}), flush=True)

    for name in options.workloads:
        tell(name, {"where": where})
        workload = Workload.build(name, options.small)
        expected = list(torch.load(options.folder / name / EXPECTED).values())
        for kind in options.kind:
            try:
                for entry in figures(workload, kind, expected, device, options):
                    tell(name, entry)
            except Exception as error:  # A peer that fails is reported, and the others go on.
                tell(name, {"way": kind, "error": " ".join(str(error).split())})
                if device == "cuda":
                    torch.cuda.synchronize()  # Ends the process, if the context is poisoned.


if __name__ == "__main__":
    main()
