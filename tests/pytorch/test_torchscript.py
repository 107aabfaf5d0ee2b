"""TorchScript modules and functions, as users save and load them."""

import copy
import io
import math
from typing import Final, NamedTuple

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch_harness import Function, X, assert_close, conv, inputs, network, nothing_compiles

from detfuse.torch import explain, optimize

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "scripted": lambda model: torch.jit.script(model),
    "traced": lambda model: torch.jit.trace(model, X, strict=False),
    "scripted and loaded": lambda model: reloaded(torch.jit.script(model)),
    "traced and loaded": lambda model: reloaded(torch.jit.trace(model, X, strict=False)),
    "frozen": lambda model: reloaded(torch.jit.freeze(torch.jit.script(model))),
}


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.up = network(), nn.ConvTranspose2d(8, 8, 2, 2)
        self.norms = nn.ModuleList([nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)])
        self.last, self.head, self.sides = nn.LayerNorm(8), nn.Linear(8, 3), [1, 2]
        self.eval()

    def forward(self, x):
        y = self.body(x)
        batch, channels, height, width = y.shape
        maps = [self.up(y), F.interpolate(y, scale_factor=2.0)]
        maps.append(F.interpolate(y, [2 * height, 2 * width], mode="bilinear"))
        y = maps[0] + maps[1] * F.elu(maps[2])
        for norm in self.norms:
            y = norm(y)
        for side in self.sides:
            y = F.max_pool2d(F.pad(y, [side, 0]), 2, 1)
        y = torch.cat([y[:, channels // 2 :], y[:, : channels // 2].sigmoid()], 1)
        rows = self.last(y.view(batch, channels, -1).transpose(1, 2))
        return {"scores": self.head(rows).softmax(-1), "first": rows[:, 0] * 2}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("error:detfuse")
def test_a_module_is_one_plan_for_every_size(form):
    fast = optimize(model := FORMS[form](Neck()))
    assert_close(fast(X), model(X))
    with nothing_compiles():
        for x in inputs():
            assert_close([fast(x), fast.forward(x)], [model(x)] * 2)
    report = explain(fast)
    assert len(report.compiled[""]) == 1 and not report.left and "PyTorch runs" not in report
    assert report.share == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_submodule_is_compiled_with_the_python_around_it(form):
    fast = optimize(model := Function(lambda a, b, x: b(a(x)), FORMS[form](network()), conv()))
    assert_close(fast(X), model(X))
    assert len(explain(fast).compiled[""]) == 1 and not explain(fast).left


def padded_as_in_tensorflow(layer, x):
    """With tensors, as `torch.jit.trace` needs for sizes to stay variable."""
    rows, columns = (((torch.ceil(it / 2) - 1) * 2 + 3 - it).clamp(min=0) for it in x.shape[2:])
    padded = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
    return layer(padded) * (x.shape[2] / 4), rows, torch.floor(x.shape[3] / 3)


@pytest.mark.filterwarnings("error:detfuse")
def test_a_traced_graph_may_divide_and_round_its_sizes():
    plain = Function(padded_as_in_tensorflow, nn.Conv2d(8, 8, 3, 2))
    fast = optimize(model := torch.jit.trace(plain, X, check_trace=False))
    assert_close(fast(X), model(X))
    with nothing_compiles():
        for x in inputs():
            assert_close(fast(x), model(x))
    assert list(explain(fast).compiled) == [""]


def test_an_object_among_the_attributes_is_guarded_by_its_contents():
    model = torch.jit.script(torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2).eval())
    maps = {"0": torch.randn(1, 8, 32, 32), "1": torch.randn(1, 8, 16, 16)}
    args = maps, [torch.tensor([[0, 0, 30, 30.0], [5, 5, 120, 120]])], [(128, 128)]
    assert_close((fast := optimize(model))(*args), model(*args))
    with nothing_compiles():
        assert_close(fast(*args), model(*args))
    model.map_levels = torchvision.ops.poolers.LevelMapper(2, 3, canonical_scale=8)
    assert_close(fast(*args), model(*args))
    assert not explain(fast).left


def test_arithmetic_on_numbers_is_torchscripts():
    @torch.jit.script
    def scaled(x: Tensor) -> Tensor:
        width = x.size(1)
        factor = (
            width**-0.5
            + 2**width
            + math.sqrt(width)
            + round(2.5)
            + sum([width, 1])
            + (7 - width) % 5
        )
        return {"by {}".format(width): x * factor}["by 8"]  # noqa: UP032

    fast = optimize(model := Function(lambda layer, x: scaled(layer(x)), conv()))
    assert_close(fast(X), model(X))
    assert not explain(fast).left


def test_a_scripted_function_is_compiled():
    @torch.jit.script
    def gate(x: Tensor, steps: int = 2) -> Tensor:
        for _ in range(steps):
            x = x * x.sigmoid()
        return x

    fast = optimize(model := Function(lambda layer, x: gate(layer(x)), conv()))
    assert_close(fast(X), model(X))
    assert "1 conv2d" in explain(fast) and "2 sigmoid" in explain(fast)


class Pair(NamedTuple):
    maps: tuple[Tensor, Tensor]
    extra: Tensor | None


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.factor, self.shifts = conv(), 2.0, [1.0]
        self.eval()

    def forward(self, x, negate: bool = False):
        y = self.layer(x) * self.factor + self.shifts[0]
        return Pair((-y if negate else y, y + 1), None if x.size(2) < 8 else y * 2)


def test_arguments_branches_and_named_tuples_are_as_in_torchscript():
    fast = optimize(model := reloaded(torch.jit.script(Options())))
    for x in inputs():
        for named in ({}, {"negate": True}):
            got, wanted = fast(x, **named), model(x, **named)
            assert_close([got.maps, got.extra], [wanted.maps, wanted.extra])
    assert "" in explain(fast).compiled


def test_a_change_of_a_weight_an_attribute_or_a_submodule_takes_effect():
    fast = optimize(model := reloaded(torch.jit.script(Options())))
    edits = [
        lambda: model.layer.weight.mul_(2),
        lambda: model.layer.weight.data.add_(1),
        lambda: setattr(model.layer, "bias", torch.ones(8)),
        lambda: setattr(model, "factor", 3.0),
        lambda: setattr(model, "shifts", [5.0]),
        lambda: setattr(model, "layer", copy.deepcopy(model.layer)),
        lambda: model.layer.weight.neg_(),
    ]
    for edit in [lambda: None, *edits]:
        edit()
        assert_close([fast(X).maps, fast(X).maps], [model(X).maps] * 2)
    assert not explain(fast).left


def test_a_submodule_can_be_excluded():
    fast = optimize(model := reloaded(torch.jit.script(network())), exclude="1")
    assert_close(fast(X), model(X))
    assert "PyTorch runs 1: it is excluded" in explain(fast) and explain(fast).share == 0.5


def test_an_optimized_module_is_saved_and_copied_as_torchscript():
    fast = optimize(model := torch.jit.script(network()))
    assert_close([fast(X), reloaded(fast)(X), copy.deepcopy(fast)(X)], [model(X)] * 3)
    assert fast.forward.code == model.code


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls = network(), 0
        self.eval()

    def forward(self, x):
        self.calls += 1
        y = self.body(x)
        return y * self.calls if bool(y.sum() > 0) else -y


@pytest.mark.filterwarnings("error:detfuse")
def test_torchscript_runs_what_cannot_be_traced_and_its_submodules_are_compiled():
    fast, model = (reloaded(it) for it in [torch.jit.script(Counting())] * 2)
    fast = optimize(fast)
    for x in inputs():
        assert_close(fast(x), model(x))
    assert fast.calls == 3 and list(explain(fast).compiled) == ["body"]
    assert "changes its own state" in explain(fast).left[""] and explain(fast).share == 1


@pytest.mark.filterwarnings("ignore:RCNN always returns")
def test_a_scripted_detector_has_its_layers_compiled():
    backbone = nn.Sequential(conv(3, 16, stride=4), nn.ReLU())
    backbone.out_channels = 16
    model = torchvision.models.detection.MaskRCNN(
        backbone,
        3,
        min_size=48,
        max_size=64,
        rpn_anchor_generator=torchvision.models.detection.rpn.AnchorGenerator(((16,),), ((1,),)),
        rpn_post_nms_top_n_test=8,
        box_detections_per_img=3,
    )
    fast = optimize(model := reloaded(torch.jit.script(model.eval())))
    for _ in range(2):
        images = [torch.rand(3, 48, 64)]
        assert_close(fast(images)[1], model(images)[1], 1e-3)
    assert explain(fast).share > 0.95, explain(fast)
    assert "roi_heads.box_roi_pool" in explain(fast).compiled


class CountingInABuffer(nn.Module):
    seen: dict[str, Tensor]

    def __init__(self, in_dict):
        super().__init__()
        self.body, self.in_dict, self.seen = network(), in_dict, {"calls": torch.zeros(1)}
        self.register_buffer("calls", torch.zeros(1))
        self.eval()

    def forward(self, x):
        if self.in_dict:
            self.seen["calls"] = self.seen["calls"] + x.size(2)
            return self.body(x) * self.seen["calls"]
        return self.body(x) * self.calls.add_(1)


@pytest.mark.parametrize("in_dict", [False, True])
def test_an_effect_happens_once_in_each_call(in_dict):
    fast, model = (reloaded(it) for it in [torch.jit.script(CountingInABuffer(in_dict))] * 2)
    fast = optimize(fast)
    for x in inputs():
        assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:detfuse")
def test_a_traced_module_that_is_not_compiled_whole_still_runs():
    model = torch.jit.trace(
        Function(lambda a, b, x: b(a(x)[:, :, x[0, 0, 0].argmax()]) * 2, conv(), nn.Linear(7, 2)), X
    )
    for options in ({}, {"exclude": "layers.1"}):
        assert_close((fast := optimize(model, **options))(X), model(X))
        with torch.enable_grad():
            assert_close(fast(X), model(X))


class Appending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = conv()

    def forward(self, x, found: list[Tensor] | None):
        if found is not None:
            found.append(self.layer(x))
        return x


class Calling(Counting):
    def __init__(self):
        super().__init__()
        self.child = Appending().eval()

    def forward(self, x):
        self.calls += 1
        found = [self.body(x)]
        self.child(x, found)
        return found


class Lending(nn.Module):
    """Its caller ends up with a list that another name reaches too."""

    history: list[Tensor]
    how: Final[str]

    def __init__(self, how):
        super().__init__()
        self.layer, self.history, self.how = conv(), [], how

    def forward(self, x, given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new = [self.layer(x)]
        if self.how == "returns its argument":
            return given, new
        elif self.how == "returns its attribute":
            return self.history, new
        elif self.how == "returns one list twice":
            return new, new
        elif self.how == "keeps its argument":
            self.history = given
        elif self.how == "keeps its result":
            self.history = new
        return new, [x]


class Borrowing(Counting):
    def __init__(self, how):
        super().__init__()
        self.child = Lending(how).eval()

    def forward(self, x):
        self.calls += 1
        given = [x]
        first, second = self.child(x, given)
        first.append(x), given.append(x)
        return [len(it) for it in (given, first, second, self.child.history)]


@pytest.mark.parametrize(
    "how",
    [
        *("returns its argument", "returns its attribute", "returns one list twice"),
        *("keeps its argument", "keeps its result", "shares nothing"),
    ],
)
def test_a_list_that_a_submodule_shares_stays_one_list(how):
    fast, model = (reloaded(it) for it in [torch.jit.script(Borrowing(how))] * 2)
    fast = optimize(fast)
    for x in inputs():
        assert fast(x) == model(x)
    assert ("child" in explain(fast).compiled) == (how == "shares nothing")


class Clipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = conv()

    def forward(self, x):
        return self.layer(x.relu_())


class Tallying(Counting):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total.add_(1)
        return self.body(x)


class Rereading(Counting):
    """It reads the same before and after a submodule changes it."""

    def __init__(self):
        super().__init__()
        self.clip, self.tally = Clipping().eval(), Tallying().eval()

    def forward(self, x):
        x = x + 1
        before = x.sum(), self.tally.total.exp(), self.tally.calls
        y = self.tally(self.clip(x))
        return y, before, (x.sum(), self.tally.total.exp(), self.tally.calls)


class Forking(Counting):
    def forward(self, x):
        self.calls += 1
        return self.body(torch.jit.wait(torch.jit.fork(self.body, x)))


class Raising(Counting):
    def __init__(self):
        super().__init__()
        self.body = Checked()


class Checked(nn.Conv2d):
    def __init__(self):
        super().__init__(8, 8, 1)
        self.eval()

    def forward(self, x):
        if x.size(2) == 4:
            raise ValueError("too small")
        return F.conv2d(x, self.weight)


@pytest.mark.filterwarnings("ignore:detfuse")
@pytest.mark.parametrize("kind", [Calling, Rereading, Forking, Raising])
def test_submodules_behave_as_in_torchscript(kind):
    fast, model = (reloaded(it) for it in [torch.jit.script(kind())] * 2)
    fast = optimize(fast)
    for x in inputs(6, 9, 6, 9):
        assert_close(fast(x), model(x))
    if kind is Raising:
        with pytest.raises(torch.jit.Error, match="too small"):
            fast(*inputs(4))


def test_a_script_module_may_have_a_forward_in_python():
    class Mixed(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.body = network()

        def forward(self, x):
            return self.body(x) * float(x.sum())

    fast = optimize(model := Mixed().eval())
    for x in inputs():
        assert_close(fast(x), model(x))


class Stages(nn.Module):
    """As a detector, it gathers its maps in a dict, and looks at values between its stages."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([conv() for _ in range(3)])
        self.shared, self.first, self.second = conv(stride=2), conv(), nn.Linear(8, 3)
        self.eval()

    def forward(self, x):
        maps: dict[str, Tensor] = {}
        for i, layer in enumerate(self.layers):
            x = layer(x).relu_()
            maps[str(i)] = x
        found = [self.shared(it) for it in maps.values()]
        best = torch.cat([it if float(it.mean()) > 0 else -it for it in found])
        best = best[best.flatten(1).sum(1).argsort()[: int(best.sum().abs().clamp(2, 4))]]
        return self.second(self.first(best).mean([2, 3])), maps


class Looping(Stages):
    def forward(self, x):
        found = [x]
        while len(found) < 4:
            if float(found[-1].std()) < 0.2:
                return found[:2]
            found.append(self.first(self.shared(found[-1]).relu()))
        return found


class Overwriting(Stages):
    def forward(self, x):
        if bool(x.sum() > 0):
            x = -x
        x = x + 1
        before = x.sum()
        y = self.shared(x)
        x.relu_()
        return self.first(y) + self.shared(x), x.sum() - before


@pytest.mark.filterwarnings("error:detfuse")
@pytest.mark.parametrize("load", [reloaded, lambda it: it])
@pytest.mark.parametrize(
    "kind, spans",
    [
        (Stages, ["layers 1 to 4", "layers 5 to 6"]),
        (Looping, ["layers 1 to 2"]),
        (Overwriting, ["layers 1 to 3"]),
    ],
)
def test_a_frozen_module_that_cannot_be_traced_is_compiled_in_spans(kind, spans, load):
    fast = optimize(model := load(torch.jit.freeze(torch.jit.script(kind()))))
    assert_close(fast(X), model(X))
    with nothing_compiles():
        for x in inputs(6, 9, 4, 6):
            assert_close(fast(x), model(x))
    assert list(explain(fast).compiled) == spans and explain(fast).share == 1


def test_a_layer_that_is_left_in_torchscript_counts_against_the_share():
    class Wide(Stages):
        def __init__(self):
            super().__init__()
            self.second = nn.Conv2d(8, 4, 3, padding=1).double().eval()

        def forward(self, x):
            y = self.first(x)
            return self.second(y.double() * float(y.max()))

    fast = optimize(model := torch.jit.freeze(torch.jit.script(Wide())))
    assert_close(fast(X), model(X))
    assert explain(fast).share == 2 / 3 and next(iter(explain(fast).left)) == "layer 2"


class OwnLayers(Counting):
    """It assigns one of the weights between reading and using it."""

    def __init__(self):
        super().__init__()
        self.weight, self.kernel = conv().weight, torch.randn(8, 8, 1, 1)
        self.norm, self.child = nn.BatchNorm2d(8), Appending()
        self.eval()

    def forward(self, x):
        kernel, self.kernel = self.kernel, self.kernel.flip(0)
        found = [self.norm(F.conv2d(x, self.weight, padding=1))]
        self.child(found[0], found)
        return self.body(found[1]), F.conv2d(x, kernel)


def test_the_layers_in_a_modules_own_code_are_compiled():
    fast, model = (reloaded(it) for it in [torch.jit.script(OwnLayers())] * 2)
    fast = optimize(fast)
    for x in inputs():
        assert_close(fast(x), model(x))
        for it in (fast, model):
            it.weight.mul_(2), it.norm.bias.add_(1)
    assert set(explain(fast).compiled) == {"layer 1", "child.layer", "body", "layer 2"}


class AroundAChild(OwnLayers):
    def forward(self, x):
        self.calls += 1
        return F.conv2d(self.norm(F.conv2d(x, self.weight)), self.weight)


@pytest.mark.filterwarnings("ignore:detfuse")
def test_a_span_leaves_out_what_the_options_name():
    model = torch.jit.script(AroundAChild())
    assert_close((fast := optimize(model, exclude="norm"))(X), model(X))
    assert "layers 1 to 2" in explain(fast).compiled and "runs norm: it is excl" in explain(fast)
    assert_close((fast := optimize(model, keep_fp32="norm"))(X), model(X))
    assert not explain(fast).compiled


@pytest.mark.parametrize("load", [reloaded, lambda it: it])
def test_a_traced_module_keeps_its_parts_though_they_share_a_submodule(load):
    def call(first, second, head, x):
        y = second(first(x))
        return head(y), head(y[:, :, y.mean([0, 1, 3]).argmax() % 2 :])

    shared = nn.SiLU()
    parts = (nn.Sequential(conv(), shared, conv(), shared) for _ in range(2))
    fast = optimize(model := load(torch.jit.trace(Function(call, *parts, conv()), X)))
    assert_close(fast(X), model(X))
    with nothing_compiles():
        for x in inputs(6, 9):
            assert_close(fast(x), model(x))
    assert set(explain(fast).compiled) == {"layers.0", "layers.1", "layers.2", "layer 1"}


def test_devices_and_the_attributes_of_tensors_are_followed():
    def call(layer, x):
        steps = torch.arange(x.shape[3], device=x.device)
        return layer(x) + steps + x.new_full([1], layer.bias.detach()[0])

    class Asking(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(-x if x.requires_grad or x.is_sparse else x, self.weight)

    for model in (
        torch.jit.trace(Function(call, conv()), X),
        torch.jit.script(Asking(8, 8, 1).eval()),
    ):
        fast = optimize(model)
        for x in inputs():
            assert_close(fast(x), model(x))
        assert not explain(fast).left


@pytest.mark.filterwarnings("ignore:detfuse")
@pytest.mark.parametrize(
    "scale",
    [lambda it: torch.floor(it * 10000019 / 3) % 5, lambda it: 1 / torch.ceil((it - 7) / 4) > 0],
)
def test_a_quotient_of_sizes_rounds_as_floats_do(scale):
    plain = Function(lambda layer, x: layer(x) * scale(x.shape[2]), conv())
    fast = optimize(model := torch.jit.trace(plain, X, check_trace=False))
    for x in inputs(9, 6, 7, 4):
        assert_close(fast(x), model(x))


def test_the_mode_of_a_scripted_list_of_modules_does_not_count():
    plain = Neck()
    plain.norms.training = True
    (fast := optimize(reloaded(torch.jit.script(plain))))(X)
    assert not explain(fast).left


@pytest.mark.parametrize(
    "layer, convert",
    [(conv(), torch.jit.optimize_for_inference), (nn.Conv3d(2, 2, 3, padding=1), torch.jit.freeze)],
)
def test_a_conv_that_has_no_rule_is_not_taken_for_compiled(layer, convert):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.last = layer, nn.Linear(7, 1)

        def forward(self, x):
            y = self.layer(x)
            return self.last(y if bool(y.sum() > 0) else -y)

    fast = optimize(model := convert(torch.jit.script(Mixed().eval())))
    with pytest.warns(UserWarning, match="gains little"):
        assert_close(fast(X), model(X))
    assert explain(fast).share < 0.5
