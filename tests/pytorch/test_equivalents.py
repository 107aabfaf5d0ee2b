"""Ops that no trace can follow, compiled by what they are declared to mean."""

import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch_harness import SIMULATED, Function, X, assert_close, conv, inputs, nothing_compiles

from detfuse.torch import custom_ops, explain, optimize, register_equivalent
from detfuse.torch.capture.equivalents import EQUIVALENTS
from detfuse.torch.capture.finite import assume_finite
from detfuse.torch.capture.nncf import quantize_range


@pytest.fixture(autouse=True)
def forget():
    with mock.patch.dict(EQUIVALENTS):
        yield


def native(x, slope):
    """No trace can read a clock."""
    time.time()
    return F.leaky_relu(x, slope)


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        return native(x, slope)


@torch.library.custom_op("detfuse_tests::leak", mutates_args=())
def leak(x: torch.Tensor, slope: float) -> torch.Tensor:
    return native(x, slope)


class Foreign:
    """As the functions of Cython, nanobind and ctypes, which are objects of their own classes."""

    __hash__ = None
    __call__ = staticmethod(native)


def around(op):
    return Function(lambda a, b, x: b(op(a(x), 0.25)), conv(), conv())


@pytest.mark.parametrize(
    "original, op",
    [
        (native, native),
        (f"{__name__}.native", native),
        (Leak, Leak.apply),
        (Leak.apply, Leak.apply),
        (foreign := Foreign(), foreign),
        (f"{__name__}.Leak", Leak.apply),
        (leak, torch.ops.detfuse_tests.leak),
        ("detfuse_tests::leak", leak),
        (torch.ops.detfuse_tests.leak, torch.ops.detfuse_tests.leak.default),
    ],
)
def test_a_declared_op_is_compiled_with_what_is_around_it(original, op):
    assert (fast := optimize(around(op)))(X) is not None and "" in explain(fast).left
    register_equivalent(original)(lambda x, slope: torch.where(x > 0, x, x * slope))
    fast = optimize(model := around(op))
    assert_close(fast(X), model(X))
    with nothing_compiles():
        for x in inputs():
            assert_close(fast(x), model(x))
    assert len(explain(fast).compiled[""]) == 1 and not explain(fast).left


def test_a_method_gets_its_module_and_follows_its_state():
    class Scaled(nn.Module):
        factor = 2.0

        def forward(self, x, slope):
            return native(x, slope) * self.factor

    register_equivalent(Scaled.forward)(lambda self, x, slope: F.leaky_relu(x, slope) * self.factor)
    fast = optimize(model := Function(lambda a, b, x: b(a(x), 0.5), conv(), Scaled()))
    for model.layers[1].factor in (2.0, 3.0):
        assert_close(fast(X), model(X))
    assert not explain(fast).left


def test_a_function_may_fill_its_argument():
    def fill(x, out):
        out.copy_(native(x, 0.5))

    def call(layer, x):
        fill(y := layer(x), out := torch.zeros_like(y))
        return out

    register_equivalent(fill)(lambda x, out: (out.copy_(F.leaky_relu(x, 0.5)), None)[1])
    fast = optimize(model := Function(call, conv()))
    for x in inputs():
        assert_close(fast(x), model(x))
    assert not explain(fast).left


@pytest.mark.parametrize(
    "equivalent, words",
    [
        (lambda x, slope: F.leaky_relu(x, slope * 1.01), "gives another result"),
        (lambda x, slope: F.leaky_relu(x, slope)[:1], "gives another result"),
        (lambda x, slope: F.leaky_relu_(x, slope), "gives another result"),
        (lambda x, slope: NotImplemented, "does not take its arguments"),
        (lambda x: x, "the equivalent of native fails: "),
    ],
)
def test_the_original_runs_unless_its_equivalent_agrees(equivalent, words):
    register_equivalent(native)(equivalent)
    fast = optimize(model := around(native))
    assert_close(fast(X), model(X))
    assert words in explain(fast).left[""]


@pytest.mark.parametrize(
    "meaning, equivalent",
    [
        (lambda x: x.relu().sqrt(), torch.sqrt),
        (lambda x: x.masked_fill(x < 0, -torch.inf), torch.relu),
        (lambda x: x.masked_fill(x < 0, -torch.inf), lambda x: x.masked_fill(x < 0, torch.inf)),
        (lambda x: (x > 0) + 10**6, lambda x: (x < 0) + 10**6),
        (torch.clone, lambda x: x),
        (lambda x: torch.from_numpy(x.numpy()[1:]), lambda x: x[1:].clone()),
    ],
)
def test_no_tolerance_covers_a_nan_an_infinity_an_integer_or_a_view(meaning, equivalent):
    def original(x):
        time.time()
        return meaning(x)

    register_equivalent(original)(equivalent)
    fast = optimize(model := Function(lambda a, x: (original(y := a(x)).neg_(), y), conv()))
    assert_close(fast(X), model(X))
    assert "gives another result" in explain(fast).left[""]


def test_complex_results_have_the_tolerance_too():
    def spectrum(x):
        time.time()
        return torch.fft.fft(x.double()).cfloat()

    register_equivalent(spectrum)(torch.fft.fft)
    fast = optimize(model := Function(lambda a, x: spectrum(a(x)).abs(), conv()))
    assert_close(fast(X), model(X))
    assert not explain(fast).left


def test_an_equivalent_is_not_trusted_on_empty_tensors():
    register_equivalent(native)(lambda x, slope: -x)
    fast = optimize(model := around(native))
    for x in (X[:0], X):
        assert_close(fast(x), model(x))


def test_an_excluded_module_runs_the_original():
    register_equivalent(native)(F.leaky_relu)
    inner = Function(lambda x: native(x, 0.5))
    fast = optimize(Function(lambda a, b, x: b(a(x)), conv(), inner), exclude="layers.1")
    fast(X)
    with mock.patch.object(time, "time") as clock:
        fast(X)
    assert clock.called and list(explain(fast).compiled) == ["layers.0"]


def test_a_patch_of_the_original_takes_effect():
    register_equivalent(f"{__name__}.Leak")(F.leaky_relu)
    fast = optimize(model := around(Leak.apply))
    fast(X)
    with mock.patch.object(Leak, "forward", staticmethod(lambda ctx, x, slope: x * slope)):
        assert_close(fast(X), model(X))


def test_what_cannot_have_an_equivalent_is_refused():
    with pytest.raises(TypeError, match="forward of the module's class"):
        register_equivalent(nn.ReLU)


def test_the_original_runs_for_a_tensor_that_was_assumed_finite_and_is_not():
    def spoilt(x, slope):
        return native(x, slope) + x.sum() * 0

    register_equivalent(spoilt)(lambda x, slope: (assume_finite(x), F.leaky_relu(x, slope))[1])
    fast, bad = optimize(model := around(spoilt)), X.clone()
    bad[0, 0, 0, 0] = torch.nan
    for x in (bad, X, bad, X):
        assert_close(fast(x), model(x))
        assert ("" in explain(fast).left) == (x is bad)


def test_an_empty_level_is_no_branch_in_a_pooler_like_mmdets():
    def pool(feats, rois):
        time.time()
        return torchvision.ops.MultiScaleRoIAlign(
            ["0", "1"], 3, 2, canonical_scale=16, canonical_level=1
        )(dict(zip("01", feats, strict=True)), [rois[:, 1:]], [(32, 32)])

    @register_equivalent(pool)
    def by_levels(feats, rois):
        sides = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        levels = (torch.log2(sides / 16) + 1e-6).floor().clamp(0, 1).long()
        pooled = feats[0].new_zeros(rois.size(0), 8, 3, 3)
        for level, feat in enumerate(feats):
            rows = (levels == level).nonzero().squeeze(1)
            pooled[rows] = custom_ops.roi_align(
                feat, rois[rows], 0.5 / 2**level, 3, 3, 2, False, "avg"
            )
        return pooled

    feats = [torch.randn(1, 8, 16, 16), torch.randn(1, 8, 8, 8)]
    rois = torch.tensor([[0.0, 1, 1, 9, 9], [0, -4, -3, 36, 38], [0, 3, 2, 20, 12]])
    fast = optimize(model := Function(pool))
    for rows in (rois[:1], rois, rois[1:2], rois[:0]):
        assert_close(fast(feats, rows), model(feats, rows))
    assert "1 kernel for the CPU" in explain(fast) and len(explain(fast).compiled[""]) == 1


@pytest.mark.parametrize("count", [0, 1, 700])
def test_nms_in_order_keeps_what_torchvision_keeps(count):
    corners = torch.randint(0, 40, (count, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(-1, 12, (count, 2))], 1)
    falling = torch.arange(count, 0, -1.0)
    assert torch.equal(
        custom_ops.nms_in_order(boxes, 0.5), torchvision.ops.nms(boxes, falling, 0.5)
    )


class Quantised(nn.Module):
    """With the ranges of NNCF's quantisers: unsigned, signed, and with any zero point."""

    def __init__(self, middle=F.relu):
        super().__init__()
        self.layers, self.middle = nn.ModuleList([conv(32, 32), conv(32, 32), conv(32, 32)]), middle
        self.ranges = [
            torch.tensor(it) for it in ([-4 * 128 / 127, 4 * 255 / 127], [0, 2.55], [-0.6, 1.53])
        ]
        self.eval()

    def forward(self, x):
        for i, (layer, (low, extent)) in enumerate(zip(self.layers, self.ranges, strict=True)):
            most = layer.weight.abs().amax([1, 2, 3], True)
            weight = quantize_range(layer.weight, -most, 2 * most, 127)
            x = F.conv2d(quantize_range(x, low, extent, 256), weight, layer.bias, padding=1)
            x = self.middle(x) if i == 0 else x
        return x


@pytest.mark.parametrize("simulate", SIMULATED)
def test_quantisers_of_ranges_become_integer_convs(simulate):
    fast, x = optimize(model := Quantised(), simulate=simulate), torch.randn(1, 32, 6, 7)
    assert_close(fast(x), model(x), 2e-2)
    assert (fast(x) - model(x)).abs().median() < 1e-5
    (plan,) = explain(fast).compiled[""]
    assert plan.count("integer_conv") == 3, plan


@pytest.mark.parametrize("middle", [F.relu, torch.sqrt])
def test_nan_passes_through_a_quantiser_of_a_range(middle):
    fast, x = optimize(model := Quantised(middle)), torch.randn(1, 32, 9, 9)
    fast(x)
    x[0, 0, 0, 0] = torch.nan if middle is F.relu else 0
    assert model(x).isnan().any() and torch.equal(fast(x).isnan(), model(x).isnan())
