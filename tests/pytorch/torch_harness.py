"""DETFUSE_TEST_DEVICE=cuda moves the models to a GPU. DETFUSE_TEST_FULL=1 takes pretrained
backbones from Hugging Face, a photograph and full sizes."""

import contextlib
import os
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import detfuse.torch
from detfuse.torch.capture.tracer import Tracer
from detfuse.torch.options import Options

DEVICE = "cuda" if os.environ.get("DETFUSE_TEST_DEVICE") == "cuda" else "cpu"
FULL = "DETFUSE_TEST_FULL" in os.environ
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


@contextlib.contextmanager
def nothing_compiles():
    """Nor is anything traced, as it would be if a compiled module could not serve a call."""
    with (
        mock.patch.object(Options, "compile", autospec=True, side_effect=Options.compile) as plans,
        mock.patch.object(Tracer, "run", autospec=True, side_effect=Tracer.run) as traces,
    ):
        yield
    assert plans.call_count == traces.call_count == 0
