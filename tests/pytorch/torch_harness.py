"""DETFUSE_TEST_DEVICE=cuda moves the models to a GPU. DETFUSE_TEST_FULL=1 takes pretrained
backbones from Hugging Face, a photograph and full sizes."""

import contextlib
import os
import sys
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import detfuse.torch
from detfuse._model import Model
from detfuse.torch.capture.tracer import Tracer
from detfuse.torch.options import Options

DEVICE = "cuda" if os.environ.get("DETFUSE_TEST_DEVICE") == "cuda" else "cpu"
FULL = "DETFUSE_TEST_FULL" in os.environ
GPU = None if DEVICE == "cuda" else "sm_80"
SIMULATED = [None, GPU] if GPU else [None]
X = torch.randn(2, 8, 6, 7, generator=torch.Generator().manual_seed(0))
torch.backends.cudnn.allow_tf32 = False


class Function(nn.Module):
    """`call(*layers, *inputs)`."""

    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)
        self.eval()

    def forward(self, *inputs, **named):
        return self.call(*self.layers, *inputs, **named)


def conv(channels=8, filters=8, size=3, **options):
    return nn.Conv2d(channels, filters, size, padding=size // 2, **options).eval()


def network():
    def block():
        return nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU(inplace=True))

    model = nn.Sequential(block(), block())
    model(X)
    return model.eval()


def inputs(*sides):
    return [torch.randn(2, 8, side, side + 1) for side in sides or (6, 9, 4)]


def placed(tree):
    return tree_map_only((torch.Tensor, nn.Module), lambda it: it.to(DEVICE), tree)


def error(got, wanted):
    """The worst, as a share of each tensor's largest value."""
    worst = 0
    for a, b in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b and type(a) is type(b)
            continue
        assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        assert torch.equal(a.isnan(), b.isnan())
        if b.numel():
            a, b = a.double().nan_to_num(), b.double().nan_to_num()
            worst = max(worst, float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)))
    return worst


def assert_close(got, wanted, tolerance=1e-4):
    assert (worst := error(got, wanted)) <= tolerance, worst


def compiled(model):
    print(detfuse.torch.explain(model))
    return set(detfuse.torch.explain(model).compiled)


# A mask that indexes a tensor runs `nonzero`.
READS = {
    "aten::_local_scalar_dense": "scalars",
    "aten::nonzero": "nonzero",
    "aten::_unique2": "unique",
    "aten::unique_consecutive": "unique",
    "torchvision::nms": "nms",
}


def waits(model, *args):
    """The result, and how often each op ran for which the host would wait on a GPU."""
    run, lists = Model._run, 0
    plans = mock.patch.object(Model, "_run", autospec=True, side_effect=run)

    def note(frame, event, function):  # A patch of `tolist` would be seen, and no op shows it.
        nonlocal lists
        if event == "c_call" and function.__name__ == "tolist":
            lists += isinstance(function.__self__, torch.Tensor)

    with plans as runs, torch.autograd.profiler.profile() as profile:
        outer = sys.getprofile()
        sys.setprofile(note)
        try:
            result = model(*args)
        finally:
            sys.setprofile(outer)
    events = Counter(READS[it.name] for it in profile.function_events if it.name in READS)
    counting = (any(it.bounded for it in call.args[0].outputs) for call in runs.call_args_list)
    return result, events + Counter(lists=lists, plans=sum(counting))


@contextlib.contextmanager
def nothing_compiles():
    """Nor is anything traced, as it would be if a compiled module could not serve a call."""
    with (
        mock.patch.object(Options, "compile", autospec=True, side_effect=Options.compile) as plans,
        mock.patch.object(Tracer, "run", autospec=True, side_effect=Tracer.run) as traces,
    ):
        yield
    assert plans.call_count == traces.call_count == 0
