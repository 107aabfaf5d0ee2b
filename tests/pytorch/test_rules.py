"""Each lowering against PyTorch, behind a conv, at the traced size and at others."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_opinfo import Sample, outcome
from test_opinfo import check as agree
from torch import nn
from torch_harness import DEVICE, Function, assert_close, conv, nothing_compiles, placed

from detfuse.torch import explain, optimize, reference
from detfuse.torch.rules.lowering import RULES

SIZES = [(2, 14, 10), (1, 9, 23), (3, 4, 4)]
EIGHT = torch.linspace(0.5, 2, 8, device=DEVICE)
ZEROS = torch.arange(8, dtype=torch.int32, device=DEVICE)


def written(x):
    y = x * 2
    y += x
    y.sub_(1).mul_(0.5).div_(3).clamp_(-0.2, 0.1)
    return F.hardtanh(F.leaky_relu(y, 0.1, inplace=True), -0.01, 0.05, True)


def same_padding(x):
    pads = [max((math.ceil(side / 2) - 1) * 2 + 3 - side, 0) for side in x.shape[:1:-1]]
    return F.pad(x, [it for pad in pads for it in (pad // 2, pad - pad // 2)])


def shuffle(x):
    n, c, h, w = x.size()
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, -1, h, w)


CASES = {
    "conv": nn.Conv2d(8, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
    "conv_same": nn.Conv2d(8, 4, (2, 3), padding="same", dilation=(1, 2), bias=False),
    "conv_valid": nn.Conv2d(8, 4, 3, padding="valid"),
    "conv_reflect": nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect", groups=8),
    "conv_transpose": nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=4),
    "weight_norm": nn.utils.parametrizations.weight_norm(conv()),
    "linear": Function(lambda fc, x: fc(x.permute(0, 2, 3, 1)), nn.Linear(8, 5)),
    "pools": lambda x: (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, (2, 1), dilation=2),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool2d(x, 3, 1, 1),
        F.avg_pool2d(x, 2, ceil_mode=True),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, (1, 1)),
        F.adaptive_avg_pool2d(F.interpolate(x, size=(6, 4)), (3, 2)),
    ),
    "reductions": lambda x: (x.mean((2, 3)), x.sum(1, keepdim=True), x.amax(-1), x.amin([0, 2])),
    "softmax": lambda x: (x.softmax(1), F.softmax(x.flatten(2), dim=-1), F.normalize(x)),
    "batch_norm": lambda x: F.batch_norm(x, EIGHT, EIGHT * 2, None, EIGHT - 1, eps=0.1),
    "group_norm": lambda x: (F.group_norm(x, 2, EIGHT, -EIGHT), F.instance_norm(x, bias=EIGHT)),
    "layer_norm": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (8,), EIGHT, EIGHT),
    "nearest": lambda x: (
        F.interpolate(x, scale_factor=3),
        F.interpolate(x, scale_factor=0.5),
        F.interpolate(x, size=(46, 82)),
        F.interpolate(F.max_pool2d(x, 3, 2, 1), size=x.shape[-2:]) + x,
    ),
    "bilinear": lambda x: (
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, scale_factor=(0.5, 4), mode="bilinear", recompute_scale_factor=True),
        F.interpolate(x, scale_factor=0.5, mode="bilinear"),
        F.interpolate(x, size=(x.size(2) * 2 - 1, 1), mode="bilinear"),
        F.interpolate(x, size=7, mode="bilinear", align_corners=True),
    ),
    "activations": lambda x: [
        function(x * scale)
        for scale in (0.3, 30)
        for function in (F.relu, F.relu6, F.silu, F.hardswish, F.hardsigmoid, F.mish, F.gelu)
    ],
    "more_activations": lambda x: (
        F.gelu(x * 3, approximate="tanh"),
        F.elu(x, 0.5),
        F.softplus(x * 30),
        x.erf(),
        F.prelu(x, EIGHT),
        F.prelu(x, EIGHT[:1]),
        torch.sigmoid(x),
        x.tanh(),
        F.dropout(x, training=False) + 1,
    ),
    "arithmetic": lambda x: (
        (1 - x) * 2 + x / 3 - 2 / (x**2 + 1),
        torch.add(x, EIGHT.view(8, 1, 1), alpha=-2),
        torch.maximum(x, -x.neg().square()).minimum(x.exp()),
        (x.abs() + 1).log2() + (x.abs() + 1).log() + (x.abs() + 1).rsqrt() + x.abs() ** 0.5,
        x.clamp(min=0).sqrt() + x.clamp_max(0.1) + x.clamp_min(0) + (x * x + 1).reciprocal(),
        x / x.size(2) + x.shape[3],
    ),
    "comparisons": lambda x: (
        torch.where(x > 0, x, 0.5),
        x <= 0.1,
        x >= x * x,
        x < 0,
        x.floor() == 0,
    ),
    "conversions": lambda x: ((x * 3).long() * 2 - 1, (x * 3).int().float(), x.round() + x.ceil()),
    "in_place": written,
    "quantisers": lambda x: (
        torch.fake_quantize_per_tensor_affine(x.round() / 4, 0.1, 3, 0, 7),
        torch.fake_quantize_per_channel_affine(x.round() / 2, EIGHT, ZEROS, 1, 0, 7),
    ),
    "reshapes": lambda x: (
        shuffle(x),
        x.reshape(x.shape[0], -1, 4, *x.shape[2:]).permute(0, 3, 4, 1, 2).reshape(len(x), -1, 4),
        x.unsqueeze(-1).expand(-1, -1, -1, -1, 2).flatten(3),
        x.mean(1, True).expand_as(x).view_as(x).squeeze(1),
        F.pixel_shuffle(x, 2),
    ),
    "pieces": lambda x: (
        torch.cat(x.chunk(3, 1)[::-1], 1),
        torch.stack(x.split([2, 2, 4], dim=1)[:2], -1),
        [-it for it in x.split(5, 1)],
        -x.unbind(1)[3],
        torch.cat([x, x[..., :1]], dim=-1),
    ),
    "indexing": lambda x: (
        -x[..., ::2, 1::2],
        -x[:, -1, None, -3:-1],
        -x[0, 2:100, :, :-20],
        -x[:, :, : x.size(3) - 12],
        -x[:, :, x.size(2) // 2 :],
    ),
    "pads": lambda x: (
        F.pad(x, (1, 2, 0, -1), value=0.5),
        F.pad(x, (2, 1, 1, 0), "replicate"),
        F.pad(x, (1, 1, 2, 2), "circular"),
        F.pad(x, (0, 0, 0, 0, 3, 1)),
        same_padding(x),
    ),
    "fills": lambda x: (
        torch.cat([x, torch.ones_like(x), x.new_zeros(len(x), 2, *x.shape[2:])], 1),
        x + torch.full(x.shape[2:], 2.0, device=x.device) + x.new_full((x.size(3),), x.size(0)),
    ),
}


def check(case, **options):
    body = case if isinstance(case, nn.Module) else Function(case)
    model = nn.Sequential(conv(4), body).eval()
    model = model if options else placed(model)
    fast = optimize(model, **options)
    inputs = [torch.randn(n, 4, h, w).to(model[0].weight.device) for n, h, w in SIZES]
    fast(inputs[0])
    report = explain(fast)
    assert list(report.compiled) == [""] and "PyTorch runs" not in report, report
    with nothing_compiles():
        for x in inputs:
            assert_close(fast(x), model(x), 1e-5)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_pytorchs_result(name):
    check(CASES[name])


@pytest.mark.skipif(DEVICE == "cuda", reason="the others have run on the GPU")
@pytest.mark.parametrize("name", ["nearest", "more_activations", "layer_norm", "quantisers"])
def test_on_the_simulator(name):
    check(CASES[name], simulate="sm_80")


def test_every_rule_names_a_function():
    verbs = {
        name.rpartition(".")[2] for name in RULES if name.startswith(("torch.", "F.", "Tensor."))
    }
    assert [
        it for it in verbs if not any(hasattr(space, it) for space in (torch, F, torch.Tensor))
    ] == []


def test_a_nearest_resize_breaks_ties_as_pytorch_does():
    model = placed(
        Function(lambda layer, x, size: F.interpolate(layer(x), (1, size)), conv(1, 1, 1))
    )
    fast = optimize(model)
    for width in range(1, 60):
        x = torch.arange(float(width), device=DEVICE).view(1, 1, 1, -1)
        for size in range(1, 100):
            assert_close(fast(x, size), model(x, size))
    assert len(explain(fast).compiled[""]) == 1


def values(*numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype, device=DEVICE)


ODD = values(0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -30, 30, 3, -3, 0.3, -0.3)
BYTES = values(0, 1, 7, 44, 200, 255, dtype=torch.uint8)
LONGS = values(0, -1, 2049, 2051, 2**24 + 1, 2**32 + 7, -(2**62), dtype=torch.int64)
HALVES = values(0, 0.1, -0.1, 1e-3, 2, -6e4, 6e4, dtype=torch.float16)
POWERS = values(*(2.0**it for it in range(-149, 128)))
WHOLE = torch.arange(1.0, 200, device=DEVICE)
# Each has a function and its inputs. Rounding to whole numbers shows an error in the last place.
VALUES = {
    "alpha": (lambda x: (torch.rsub(x, 1, alpha=0.9), torch.rsub(x, x * 3, alpha=2)), ODD),
    "log2": (lambda x: (x.log2().floor(), x.log2().ceil()), POWERS),
    "reflected_division": (lambda x: (x / x * 0 + (41 / x)).floor(), WHOLE),
    "means": (lambda x: x.view(1, 1, -1, 1).expand(1, 1, -1, 41).mean(-1).floor(), WHOLE),
    "activations": (lambda x: (F.silu(x), F.mish(x), F.gelu(x, approximate="tanh")), ODD),
    "slopes": (lambda x: [F.leaky_relu(x, it) for it in (0.1, 0, -0.5, math.inf)], ODD),
    "filled_zero": (lambda x: F.pad(x, (1, 1), value=-0.0), ODD),
    "quantiser": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 7), ODD),
    "zero_norm": (lambda x: F.normalize(x[:, None]), HALVES),
    "wrapped_scalars": (lambda x: (x == -1, x < 300, x + 300, x * -1, x > 6.5), BYTES),
    "wrapped_tensor": (lambda x, y: (torch.maximum(x, y), x == y), BYTES, LONGS[5]),
    "rounded_integers": (lambda x: (x + (x * 0 + 1).half() - 2048, x == 2.0**24), LONGS),
    "narrow_scalars": (lambda x: ((x + 0.1) * 6e4, x * 1e5, x / 1e5, x == 0.1), HALVES),
    "wider_operand": (lambda x, y: x.add_(y), HALVES, HALVES.float() * -1.5),
    "stored_comparison": (lambda x: x.lt_(7.5), BYTES),
    "bool_fill": (lambda x: x + torch.full_like(x, 0.5, dtype=torch.bool), ODD),
    "large_size": (lambda x: x + x.size(0) * 10**9, LONGS),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_rule_keeps_pytorchs_types_and_special_values(name):
    function, *inputs = VALUES[name]
    assert agree(name, Sample(function), inputs, []) == ["lowered"]


TENTH = torch.tensor(0.1, dtype=torch.float64)
REFUSED = {
    "compared_as_doubles": (lambda x: x == TENTH, ODD[10] / 3),
    "nan_bound": (lambda x: x.clamp(min=math.nan), ODD),
    "checked_fill": (lambda x: torch.full_like(x, x[0]), BYTES),
    "root_of_fp16": (lambda x: x**0.5, ODD.half()),
}


@pytest.mark.skipif(DEVICE == "cuda", reason="they follow PyTorch's kernels for the CPU")
@pytest.mark.parametrize("name", REFUSED)
def test_a_rule_refuses_what_it_would_get_wrong(name):
    function, *inputs = REFUSED[name]
    assert agree(name, Sample(function), inputs, []) == ["left"]


@pytest.mark.skipif(DEVICE == "cuda", reason="it has run on the GPU")
@pytest.mark.parametrize("name", ["log2", "slopes", "quantiser", "wrapped_scalars"])
def test_special_values_on_the_simulator(name):
    function, *inputs = VALUES[name]
    assert agree(name, Sample(function), inputs, [], simulate="sm_80") == ["lowered"]


def test_gelu_keeps_infinity():
    """oneDNN's kernel, which PyTorch takes for some CPU tensors, gives NaN."""
    fast = optimize(Sample(F.gelu))
    got = outcome(fast, [values(math.inf, -math.inf, 1e30, -1e30)])[0]
    torch.testing.assert_close(got, values(math.inf, math.nan, 1e30, 0), equal_nan=True)
    assert explain(fast).compiled and "PyTorch runs" not in explain(fast)


MAP = 2, 8, 4, 4
# Each has a function, the shapes that are traced, and others for which PyTorch does something else.
CHANGES = {
    "circular_cut": (lambda x: F.pad(x, (4 - x.size(2), 2), "circular"), [(1, 1, 3)], [(1, 1, 6)]),
    "reflected_cut": (lambda x: F.pad(x, (4 - x.size(2), 2), "reflect"), [(1, 1, 3)], [(1, 1, 6)]),
    "two_turns": (lambda x: F.pad(x, (3, 0), "circular"), [(1, 1, 3)], [(1, 1, 2)]),
    "two_reflections": (lambda x: F.pad(x, (0, 3), "reflect"), [(1, 1, 4)], [(1, 1, 3)]),
    "long_cut": (lambda x: F.pad(x, (-3, 5)), [(4,)], [(2,)]),
    "short_split": (lambda x: x.split([1, 2]), [(3,)], [(5,)]),
    "unused_piece": (lambda x: x.split([2, x.size(0) - 2])[1][:0], [(3,)], [(1,)]),
    "index": (lambda x: x[2][:0], [(3, 2)], [(2, 2)]),
    "expand": (lambda x: x.expand(1, 3), [(1, 3)], [(2, 3)]),
    "expand_as": (lambda x, y: x.expand_as(y), [(3,), (3,)], [(3,), (1,)]),
    "open_size": (lambda x: x.view(x.size(0), -1), [(2, 3)], [(0, 3)]),
    "two_reshapes": (lambda x: x.view(-1, 2).view(-1), [(4,)], [(3,)]),
    "growth_in_place": (lambda x, y: x[1:].clone().add_(y[1:]), [(3,), (3,)], [(2,), (3,)]),
    "no_maximum": (lambda x: x.amax(1), [(2, 3)], [(2, 0)]),
    "no_rows": (lambda x: F.conv2d(x, EIGHT.view(1, 8, 1, 1), padding=1), [MAP], [(2, 8, 0, 4)]),
    "no_channels": (lambda x: F.max_pool2d(x, 2), [MAP], [(2, 0, 4, 4)]),
    "resized_away": (lambda x: F.interpolate(x, scale_factor=0.5), [MAP], [(2, 8, 1, 4)]),
    "lone_value": (F.instance_norm, [MAP], [(2, 8, 1, 1)]),
    "lone_group": (lambda x: F.group_norm(x, 8), [MAP], [(1, 8, 1, 1)]),
    "short_weight": (lambda x, w: F.group_norm(x, 2, w), [MAP, (8,)], [MAP, (1,)]),
    "many_slopes": (lambda x: F.prelu(x[:, 1:], EIGHT), [(2, 9)], [(2, 2)]),
    "large_fill": (lambda x: x.new_full((2,), len(x), dtype=torch.uint8), [(3,)], [(300,)]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_plan_does_not_serve_sizes_that_its_rule_does_not_hold_for(name):
    function, *calls = CHANGES[name]
    traced, later = ([torch.randn(it, device=DEVICE) for it in shapes] for shapes in calls)
    first, second = agree(name, Sample(function), traced, [later])
    assert first == "lowered" and second != "other sizes with no new trace"


LEFT = {
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "odd_scale": lambda x: F.interpolate(x, scale_factor=1.7),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 3),
    "indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "double": lambda x: (x.double() * 2).float(),
    "floor_division": lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "by_size": lambda x: x * (x.size(2) ** -0.5),
    "gather": lambda x: x[:, [7, 0, 1, 2, 3, 4, 5, 6]],
    "assignment": lambda x: (x.__setitem__((slice(None), 2), 5.0), x)[1],
    "out": lambda x: torch.add(x, 1, out=torch.empty_like(x)),
    "reinterpret": lambda x: x.view(torch.int32).view(torch.float32),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_has_no_rule_runs_in_pytorch_between_two_plans(name):
    model = placed(nn.Sequential(conv(4), Function(LEFT[name]), conv()).eval())
    fast = optimize(model)
    inputs = [torch.randn(n, 4, h, w, device=DEVICE) for n, h, w in SIZES]
    fast(inputs[0])
    assert len(explain(fast).compiled[""]) == 2 and "PyTorch runs" in explain(fast)
    with nothing_compiles():
        for x in inputs:
            assert_close(fast(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_model_keeps_its_type(dtype):
    model = placed(nn.Sequential(conv(), nn.BatchNorm2d(8), nn.SiLU(), conv()).eval().to(dtype))
    x, fast = torch.randn(1, 8, 9, 9, dtype=dtype, device=DEVICE), optimize(model)
    assert_close(fast(x), model(x), 2e-2)
    assert "PyTorch runs" not in explain(fast) and explain(fast).compiled


def test_the_manual_lists_the_rules():
    page = Path(__file__).parents[2] / "docs/pytorch-functions.md"
    assert page.read_text() == reference.page() + "\n"


@pytest.mark.skipif(DEVICE == "cuda", reason="cuBLAS keeps these products")
@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_is_one_plan(need_weights):
    def call(layer, attention, x):
        rows = layer(x).flatten(2).permute(2, 0, 1)
        return attention(rows, rows * 2, rows + 1, need_weights=need_weights)[0] + 1

    fast = optimize(model := Function(call, conv(8, 32), nn.MultiheadAttention(32, 2)))
    fast(torch.randn(2, 8, 5, 4))
    with nothing_compiles():
        for batch, *size in SIZES:
            assert_close(fast(x := torch.randn(batch, 8, *size)), model(x))
    assert len(explain(fast).compiled[""]) == 1 and explain(fast).share == 1


def test_many_thin_products_stay_with_pytorch():
    fast = optimize(model := Function(lambda layer, x: layer(x) @ x, conv()))
    assert_close(fast(x := torch.randn(600, 8, 4, 4)), model(x))
    assert "1 matmul: PyTorch is faster for such thin matrices" in explain(fast)
