"""The drop-in ops, and the back end of torch.compile."""

import logging

import pytest
import torch
import torchvision
from cascade import Boxes, Pooler
from detectors import detector, picture, unmatched
from torch import nn
from torch_harness import DEVICE, Function, assert_close, conv, nothing_compiles, placed

import detfuse.torch
from detfuse.torch import custom_ops, explain, ops, optimize


def box_lists(*counts, side=60):
    corners = [torch.rand(count, 2) * side - 5 for count in counts]
    return placed([torch.cat([it, it + 1 + side ** torch.rand(len(it), 2)], 1) for it in corners])


def as_rois(lists):
    return torchvision.ops._utils.convert_boxes_to_roi_format(lists)


def maps(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize("form", [list, as_rois])
@pytest.mark.parametrize(
    "name, args",
    [("roi_align", (3,)), ("roi_align", ((2, 5), 0.25, 2, True)), ("ps_roi_align", (3, 0.25))],
)
def test_pooling_is_torchvisions(name, args, form):
    ours, theirs = getattr(detfuse.torch, name), getattr(torchvision.ops, name)
    ours(maps(2, 18, 5, 5), form(box_lists(1, 1)), *args)
    with nothing_compiles():
        for counts, x in [((4, 3), maps(2, 18, 13, 17)), ((0,), maps(1, 18, 9, 16)[..., ::2])]:
            boxes = form(box_lists(*counts))
            got = ours(x, boxes, *args)
            assert_close(got, theirs(x, boxes, *args))
            assert got.is_contiguous()


@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv_is_torchvisions(masked):
    for n, h in [(2, 5), (1, 8)]:
        x, weight, offset = maps(n, 8, 2 * h, 7), maps(6, 4, 3, 2), maps(n, 24, h, 5)
        extra = {"bias": maps(6), "mask": maps(n, 12, h, 5)} if masked else {}
        extra |= {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        wanted = torchvision.ops.deform_conv2d(x, offset, weight, **extra)
        assert_close(ops.deform_conv2d(x, offset, weight, **extra), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_deform_conv_keeps_a_narrow_type(dtype):
    operands = [it.to(dtype) for it in (maps(1, 8, 6, 7), maps(1, 18, 4, 5), maps(8, 8, 3, 3))]
    wanted = torchvision.ops.deform_conv2d(*(it.float() for it in operands))
    assert_close(ops.deform_conv2d(*operands), wanted.to(dtype), 2e-2)


def test_the_modules_of_mmcv_and_detectron2():
    x, rois = maps(2, 5, 12, 12), as_rois(box_lists(3, 2))
    wanted = torchvision.ops.roi_align(x, rois, 4, 0.25, 0, aligned=True)
    assert_close(ops.RoIAlign(4, 0.25)(x, rois), wanted)
    assert_close(ops.ROIAlign((4, 4), 0.25, 0)(x, rois), wanted)
    samples = torchvision.ops.roi_align(x, rois, 8, 0.25, 1, aligned=False)
    largest = ops.RoIAlign(4, 0.25, 2, "max", False)(x, rois)
    assert_close(largest, nn.functional.max_pool2d(samples, 2))


@pytest.mark.parametrize("size", [(800, 1216), (33, 1333), (1333, 20), (97, 640), (45, 45)])
@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (32, 32), (8,)])
def test_the_pyramid_has_torchvisions_scales(size, strides):
    padded = [-(-side // 32) * 32 for side in size]
    x = {str(i): maps(2, 4, *(side // it for side in padded)) for i, it in enumerate(strides)}
    x["pool"] = maps(2, 4, 1, 1)
    args = x, box_lists(20, 9, side=900), [size, (size[0] // 2, size[1])]
    ours, theirs = (it.MultiScaleRoIAlign(list("0123"), 3, 2) for it in (ops, torchvision.ops))
    assert_close(ours(*args), theirs(*args))
    assert ours.scales == theirs.scales


def test_traced_poolers_choose_their_frameworks_levels_at_the_thresholds():
    steps = torch.arange(-40, 40, dtype=torch.int32)
    sides = (torch.tensor([[112.0], [224], [448]]).view(torch.int32) + steps).view(torch.float32)
    boxes = sides.reshape(-1, 1) * torch.tensor([0, 0, 1, 1])
    levels = [torch.full((1, 4, 128 >> i, 128 >> i), float(i)) for i in range(4)]
    named = dict(zip("0123", levels, strict=True)), [boxes], [(512, 512)]

    def call(module, given):
        return module(given[0], [Boxes(*given[1])]) if len(given) == 2 else module(*given)

    for pooler, args in [
        (torchvision.ops.MultiScaleRoIAlign(list("0123"), 1, 1), named),
        (ops.MultiScaleRoIAlign(list("0123"), 1, 1), named),
        (Pooler(1), (levels, [boxes])),
    ]:
        # On a GPU PyTorch multiplies by a divisor's inverse, which moves the thresholds.
        fast, wanted = optimize(pooler.eval()), placed(call(pooler, args))
        call(fast, placed(args))
        assert_close(call(fast, placed(args)), wanted)
        assert explain(fast).compiled[""][0].count("roi_align: ") == 1


@pytest.mark.parametrize("spelling", ["mask", "slices", "functions"])
def test_other_spellings_of_a_pooler_are_one_kernel(spelling):
    def pool(rois, *levels):
        sides = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        chosen = torch.floor(torch.log2(sides / 8 + 1e-6)).clamp(min=0, max=1).long()
        out = levels[0].new_zeros(len(rois), 4, 2, 2)
        for i, level in enumerate(levels):
            rows = chosen == i if spelling == "mask" else (chosen == i).nonzero().squeeze(1)
            if spelling == "functions":
                pooled = ops.roi_align(level, rois.index_select(0, rows), 2, 0.5**i)
                out.index_copy_(0, rows, pooled)
            else:
                out[rows, ...] = ops.roi_align(level, rois[rows, :], 2, 0.5**i)
        return out

    fast = optimize(model := Function(pool))
    for counts in [(20, 9), (1, 0)]:
        args = as_rois(box_lists(*counts)), maps(2, 4, 60, 60), maps(2, 4, 30, 30)
        assert_close(fast(*args), model(*args))
    (plan,) = explain(fast).compiled[""]
    assert plan.count("\n  k") == 1 and "PyTorch runs" not in explain(fast)


@pytest.mark.filterwarnings("ignore:detfuse")
def test_gradients_and_float64_go_to_torchvision():
    x, boxes = maps(1, 9, 8, 8), box_lists(3)
    assert_close(
        ops.roi_align(x.double(), [boxes[0].double()], 3).float(), ops.roi_align(x, boxes, 3)
    )
    with torch.enable_grad():
        x.requires_grad_()
        for call in (
            lambda it: it.ps_roi_align(x, boxes, 3, 0.2),
            lambda it: it.MultiScaleRoIAlign("ab", 2, 2)(
                {"a": x, "b": x[..., ::2, ::2]}, boxes, [(64, 64)]
            ),
        ):
            assert_close(*(torch.autograd.grad(call(it).sum(), x) for it in (ops, torchvision.ops)))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Kx5"):
        ops.roi_align(maps(1, 4, 5, 5), box_lists(2)[0], 3)
    with pytest.raises(ValueError, match="channel count"):
        ops.ps_roi_align(maps(1, 4, 5, 5), box_lists(2), 3)


def test_the_custom_ops_have_shape_functions():
    x, rois = maps(2, 8, 6, 6), as_rois(box_lists(2, 1))
    for op, args in [
        (custom_ops.roi_align, (x, rois, 0.5, 2, 3, 2, True, "avg")),
        (custom_ops.ps_roi_align, (x, rois, 0.5, 2, 2, 2)),
        (custom_ops.multiscale_roi_align, ([x, x], rois, [0.5, 0.25], [2, 3], 2, [1, 2], 224.0, 4)),
        (
            custom_ops.deform_conv2d,
            (x, maps(4, 8, 1, 1), maps(2, 2, 6, 6), None, None, [1, 1, 0, 0, 1, 1], 1, 1),
        ),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.fixture
def graphs(caplog):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "detfuse")
    return lambda: [it.getMessage() for it in caplog.records if it.name == "detfuse"]


@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile(dynamic, graphs):
    def call(stem, norm, head, x, boxes):
        y = norm(stem(x)).relu_()
        pooled = head(ops.roi_align(y, boxes, 2, 0.25)).flatten(1)
        return y.view(x.size(0), -1, x.size(2) * x.size(3)), pooled.topk(2).values

    for model in [placed(Function(call, conv(), nn.BatchNorm2d(8), conv())) for _ in range(2)]:
        fast = torch.compile(model, backend=detfuse.torch.backend, dynamic=dynamic, fullgraph=True)
        for n, side in [(2, 9), (2, 12), (2, 5)]:
            args = maps(n, 8, side, side + 1), box_lists(side, 3)
            assert_close(fast(*args), model(*args))
        model.layers[1].running_mean.add_(1)
        assert_close(fast(*args), model(*args))
    assert len(graphs()) == (2 if dynamic else 3)
    assert all(
        "2 conv2d" in it and "1 roi_align" in it and "batch_norm:" not in it for it in graphs()
    ), graphs()


@pytest.mark.filterwarnings("ignore:detfuse")
def test_torch_compile_leaves_gradients_to_pytorch(graphs):
    model, x = placed(conv()), maps(1, 8, 4, 4)
    with torch.enable_grad():
        assert torch.compile(model, backend=detfuse.torch.backend)(x).grad_fn
    assert not graphs()


def test_torch_compile_on_a_detector(graphs):
    model = detector("fasterrcnn_mobilenet_v3_large_320_fpn").to(DEVICE)
    images = [picture(200, 300).to(DEVICE)]
    (got,), (wanted,) = torch.compile(model, backend=detfuse.torch.backend)(images), model(images)
    assert unmatched(got, wanted, 1e-3) <= 2 < len(wanted["boxes"])
    assert any("66 conv2d" in it for it in graphs()) and not any("is left" in it for it in graphs())
