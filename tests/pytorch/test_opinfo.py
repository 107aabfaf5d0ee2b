"""Each rule on PyTorch's own `OpInfo` samples, at the traced size and at others.

A run takes a seeded share of them, and a number in DETFUSE_TEST_OPINFO is another seed. With `all`
there, a rule takes every sample, and a larger share under its other names. `-rP` shows the counts.
"""

import functools
import itertools
import os
import random
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch_harness import DEVICE

from detfuse.torch import explain, optimize
from detfuse.torch.rules.lowering import RULES

CHOICE = os.environ.get("DETFUSE_TEST_OPINFO", "0")
SHARE = 3  # How many samples a rule must lower before a seeded run goes on to the next rule.
SPACES = {"torch": torch, "F": F, "Tensor": torch.Tensor, "aten": torch.ops.aten}
FLOATS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # And their tolerances.
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
# Whether equal extents change too, and the new one's factor and offset.
RESIZES = (True, 1, 3), (True, 1, -1), (False, 1, 1), (False, 0, 1), (True, 0, 0)

# Rules that take the samples of another function.
BORROWED = {
    **{f"__{it}__": it for it in "add sub mul matmul pow eq lt le gt ge".split()},
    **{f"__i{it}__": it for it in "add sub mul".split()},
    **dict.fromkeys(["__truediv__", "__itruediv__", "__idiv__"], "true_divide"),
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__rtruediv__": "__rdiv__",
    "cpu": "float",
    "detach": "float",
    "dropout1d": "dropout2d",
    "type_as": "maximum",
}
WITHOUT_OPINFO = {
    "cuda": "it is `to`, and needs a GPU",
    "type": "it is `to`, under a name that takes only a type",
    "fake_quantize_per_tensor_affine": "test_rules.py has it",
    "fake_quantize_per_channel_affine": "test_rules.py has it",
    "deform_conv2d": "test_ops.py holds it against torchvision",
    "roi_align": "test_ops.py holds it against torchvision",
    "ps_roi_align": "test_ops.py holds it against torchvision",
    "multiscale_roi_align": "test_ops.py holds it against torchvision",
    "roi_align_rotated": "test_box_pooling.py holds it against grid_sample",
    "roi_pool": "test_box_pooling.py holds it against torchvision",
    "paste_masks_in_image": "test_tails.py holds it against torchvision",
    "positions": "it is `where` of one mask, which test_tails.py has",
    "nms_in_order": "test_equivalents.py holds it against torchvision",
    "quantize_range": "test_equivalents.py holds it against its definition",
    **dict.fromkeys(
        ["_convolution", "convolution", "upsample_bilinear2d", "upsample_nearest2d"],
        "test_torchscript.py has it",
    ),
    "put_rows": "it is detfuse's own, for the poolers of test_detectors.py",
}
# Which of two zeros these give differs between PyTorch's own kernels.
EITHER_ZERO = {
    *"amax amin clamp clamp_max clamp_min clip hardtanh maximum minimum relu relu6".split(),
    *"adaptive_max_pool2d max_pool2d".split(),
}
# The error of these follows their terms, and not each result.
SUMS = {
    *"adaptive_avg_pool2d avg_pool2d batch_norm conv2d conv_transpose2d group_norm".split(),
    *"instance_norm interpolate layer_norm linear mean sum".split(),
    *"__matmul__ addmm baddbmm bmm matmul mm scaled_dot_product_attention".split(),
}
VERBS = sorted({name.rpartition(".")[2] for name in RULES})


@functools.cache
def op_db():
    pytest.importorskip("expecttest")
    # The import forbids changes to the back ends' flags, which other tests make.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():  # noqa: B009
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def opinfos(verb):
    def names(op):
        return {it.name.removeprefix("nn.functional.") for it in (op, *op.aliases)}

    return [op for op in op_db() if BORROWED.get(verb, verb) in names(op)]


def spellings(verb):
    """Every function that the rule stands for, in place or not."""
    spaces = [space for name, space in SPACES.items() if f"{name}.{verb}" in RULES]
    names = {verb, f"{verb}_"} - {"detach_"}  # That one ends a trace.
    found = [getattr(it, name, None) for it in spaces for name in sorted(names)]
    return [it for it in found if callable(it) and getattr(it, "__objclass__", None) is not object]


def adapted(verb, args, kwargs):
    """The sample as the function takes it, with arguments that the rule has some chance with."""
    if verb == "where":
        args[:2] = args[1::-1]
    elif verb in ("zeros", "ones", "full"):  # With constant sizes they would be constants.
        args[0] = torch.empty(args[0], device=DEVICE)
    elif verb in ("pow", "__pow__") and torch.is_tensor(args[0]):
        args[1] = (2, 0.5, 2.0)[args[0].numel() % 3]
    elif verb == "adaptive_avg_pool2d" and args[1] != (5, 7):
        args[1] = 1
    elif verb in ("addmm", "baddbmm", "scaled_dot_product_attention"):
        kwargs = {}
    elif verb == "to":
        args = [torch.float16 if it is torch.float64 else it for it in args]
    elif verb == "instance_norm":
        kwargs = kwargs | {"running_mean": None, "running_var": None}
    elif verb == "batch_norm" or "dropout" in verb:
        kwargs = kwargs | {"training": False}
    return args, kwargs


def samples(verb):
    for op, dtype in itertools.product(opinfos(verb), DTYPES):
        if dtype in op.supported_dtypes(DEVICE):
            for sample in op.reference_inputs(DEVICE, dtype):  # These begin with `sample_inputs`.
                yield adapted(verb, [sample.input, *sample.args], sample.kwargs)


class Sample(nn.Module):
    """Only what is joined to a heavy op is compiled, and a result that is a view is left to
    PyTorch. So a linear layer chooses between each input or result and itself."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.ones(1, 1, device=DEVICE)
        self.eval()

    def forward(self, one, *inputs):
        gate = F.linear(one, self.weight).reshape(()) > 0
        result = self.function(*[torch.where(gate, it, it) for it in inputs])
        results = result if isinstance(result, (tuple, list)) else [result]
        return [torch.where(gate, it, it) for it in results]


class Slot:
    def __init__(self, index):
        self.index = index


def filled(tree, inputs):
    if type(tree) is dict:
        return {key: filled(it, inputs) for key, it in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([filled(it, inputs) for it in tree])
    return inputs[tree.index] if type(tree) is Slot else tree


def bound(function, args, kwargs, inputs):
    """A function of those tensors alone. The sample's others are weights."""
    slots = {id(it): Slot(i) for i, it in enumerate(inputs)}
    args, kwargs = tree_map(lambda it: slots.get(id(it), it), (args, kwargs))
    if function in (torch.zeros, torch.ones, torch.full):
        return lambda x: function(x.shape, *args[1:], **kwargs)
    return lambda *inputs: function(*filled(args, inputs), **filled(kwargs, inputs))


def resized(inputs, rng):
    """Other sizes: an extent changes wherever it occurs, or else along one axis of one tensor."""
    axes = [(i, axis) for i, x in enumerate(inputs) for axis in range(x.dim())]
    for everywhere, scale, shift in RESIZES if axes else ():
        place = rng.choice(axes)
        old = inputs[place[0]].shape[place[1]]
        new, others = old * scale + shift, list(inputs)
        if new < 0 or new == old:
            continue
        for i, axis in axes:
            if (i, axis) == place or everywhere and inputs[i].shape[axis] == old:
                x = others[i]
                x = x if old else x.new_ones([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
                others[i] = x.index_select(axis, torch.arange(new, device=DEVICE) % max(old, 1))
        yield others


def outcome(model, inputs):
    try:
        return model(torch.ones(1, 1, device=DEVICE), *inputs)
    except Exception as error:
        return error


def assert_same(verb, got, wanted):
    if isinstance(wanted, Exception):
        assert type(got) is type(wanted), f"PyTorch raises {wanted!r}"
        return
    assert not isinstance(got, Exception), repr(got)
    for a, b in zip(got, wanted, strict=True):
        tolerance, scale = FLOATS.get(b.dtype, 0), 0.05
        if verb in SUMS and b.isfinite().any():
            scale = max(float(b[b.isfinite()].abs().max()), 1)
        if verb == "interpolate" and b.dtype == torch.float32:  # Positions are rounded too.
            scale *= max(b.shape[-1] / 32, 1)
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        if tolerance and verb not in SUMS | EITHER_ZERO:
            zeros = (a == 0) & (b == 0)
            assert torch.equal(a[zeros].signbit(), b[zeros].signbit()), "a zero's sign differs"


def check(verb, model, inputs, later, **options):
    """Returns what became of the sample, and of the `later` inputs."""
    fast = optimize(model, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "detfuse: the model gains little")
        assert_same(verb, outcome(fast, inputs), outcome(model, inputs))
        report = explain(fast)
        assert list(report.compiled) == [""] and not report.left, report
        counts = ["left" if "PyTorch runs" in report else "lowered"]
        for others in later if counts == ["lowered"] else ():
            before, wanted = explain(fast).compiled, outcome(model, others)
            try:
                assert_same(verb, outcome(fast, others), wanted)
            except AssertionError as error:
                raise AssertionError(f"at {[it.shape for it in others]}: {error}") from None
            if isinstance(wanted, Exception):
                counts.append("other sizes that raise")
            else:
                kept = explain(fast).compiled == before and not explain(fast).left
                counts.append(f"other sizes with {'no' if kept else 'a'} new trace")
    # Where a compiled form fails, the original code gives the right answer, and then warns.
    assert [str(it.message) for it in said if "detfuse" in str(it.message)] == []
    return counts


def test_every_rule_has_an_opinfo_or_a_reason():
    assert {verb for verb in VERBS if not opinfos(verb)} == set(WITHOUT_OPINFO)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("verb", [it for it in VERBS if it not in WITHOUT_OPINFO])
def test_a_rule_agrees_with_pytorch(verb):
    rng, counts, failures = random.Random(CHOICE + verb), Counter(), []
    cases, functions = list(samples(verb)), spellings(verb)
    own = any(op.name.removeprefix("nn.functional.") == verb for op in opinfos(verb))
    share = SHARE if CHOICE != "all" else len(cases) if own else 10 * SHARE
    for args, kwargs in rng.sample(cases, len(cases)):
        tensors = [it for it in tree_leaves((args, kwargs)) if torch.is_tensor(it)]
        inputs = tensors[: rng.choice([1, None])]
        # Each sample goes to one of the functions that take it.
        rng.shuffle(functions)
        models = (Sample(bound(it, args, kwargs, inputs)) for it in functions)
        model = next((it for it in models if type(outcome(it, inputs)) is list), None)
        if not (model and inputs):  # With no input, the result would be a constant.
            counts["not taken"] += 1
            continue
        later = resized(inputs, rng)
        if verb == "scaled_dot_product_attention":  # PyTorch divides by the number of heads.
            later = (it for it in later if all(x.numel() for x in it))
        try:
            found = check(verb, model, inputs, later)
        except AssertionError as error:
            shown = tree_map_only(torch.Tensor, lambda it: (it.dtype, *it.shape), (args, kwargs))
            found = ["failed"]
            failures.append(f"{shown}, {len(inputs)} given: {error}")
        counts.update(found)
        if counts["lowered"] >= share:
            break
    print(verb, dict(counts))
    assert not failures, "\n".join(failures[:8])
    assert counts["lowered"]
