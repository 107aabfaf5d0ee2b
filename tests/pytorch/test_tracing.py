"""Whatever a module does with its tensors and sizes, the optimized model does the same."""

import collections
import dataclasses
import math
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import Function, X, assert_close, compiled, conv, inputs, nothing_compiles

from detfuse.torch import explain, optimize

TABLE = np.ones(3)


def assert_left(model, words):
    """The model runs its own code, and its conv is compiled alone."""
    fast = optimize(model)
    for x in inputs():
        assert_close(fast(x.clone()), model(x.clone()))
    assert words in explain(fast).left[""] and compiled(fast) == {"layers.0"}


def through_a_reshape(layer, x):
    y = layer(x)
    y.reshape(-1).zero_()
    return y


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda layer, x: layer(x) if x.sum() > 0 else -layer(x), "reads a tensor's values"),
        (lambda layer, x: layer(x) * x.max().item(), "Tensor.item (test_tracing.py:"),
        (lambda layer, x: layer(x) + torch.from_numpy(x.numpy()), "reads a tensor's values"),
        (lambda layer, x: layer(x) * (len(x[x > 1]) % 2 == 0), "how many elements were selected"),
        (lambda layer, x: layer(x) * float(x.size(2)), "one fixed size"),
        (lambda layer, x: sum(layer(x)[:, :, i] for i in range(x.size(2))), "one fixed size"),
        (lambda layer, x: layer(x) * {6: 1, 9: 2, 4: 3}[x.size(2)], "one fixed size"),
        (lambda layer, x: layer(x).as_strided((5,), (3,)), "layout"),
        (lambda layer, x: layer(x) + nn.Parameter(x + 1, False), "cannot be traced"),
        (lambda layer, x: layer(x) * x.is_contiguous(), "layout"),
        (lambda layer, x: layer(x.unsqueeze_(0)[0]), "layout"),
        (lambda layer, x: (layer(x), layer.bias[:2]), "a view of one of its own"),
        (lambda layer, x: (layer(x), torch.from_numpy(TABLE)), "a view of one of its own"),
        (lambda layer, x: layer(x) * (x.size(2) / 2).is_integer(), "one fixed size"),
        (through_a_reshape, "through a view"),
    ],
)
def test_what_a_trace_cannot_stand_for_is_left(call, words):
    assert_left(Function(call, conv()), words)


def test_branches_on_sizes_are_guarded():
    model = Function(lambda layer, x: layer(x) if x.size(2) > 5 else layer(x).relu(), conv())
    fast = optimize(model)
    for x in inputs(6, 4):
        assert_close(fast(x), model(x))
    with nothing_compiles():
        for x in inputs(5, 30, 2, 6):
            assert_close(fast(x), model(x))
    assert len(explain(fast).compiled[""]) == 2


def test_code_with_many_paths_is_not_compiled_for_each():
    def call(layer, x):
        return layer(x) * sum(1 for limit in range(20) if x.size(2) > limit)

    fast = optimize(model := Function(call, conv()))
    for x in inputs(*range(1, 9)):
        assert_close(fast(x), model(x))
    assert len(explain(fast).compiled[""]) == 3 and "layers.0" in compiled(fast)


def test_an_argument_that_is_new_each_time_ends_the_compiling():
    fast = optimize(model := Function(lambda layer, x, gain: layer(x) * gain, conv(size=1)))
    (x,) = inputs(3)
    for step in range(34):
        assert_close(fast(x, step + 0.5), model(x, step + 0.5))
    with nothing_compiles():
        assert_close(fast(x, 99.5), model(x, 99.5))


def test_a_way_of_its_own_for_empty_input_does_not_cost_the_others():
    model = Function(lambda layer, x: layer(x).relu() if len(x) else x[:, :3], conv())
    fast = optimize(model)
    for count in (0, 2, 0, 1):
        x = torch.randn(count, 8, 3, 3)
        assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


def test_a_batch_of_one_may_later_broadcast():
    fast = optimize(model := Function(lambda layer, x, y: layer(x) + y, conv()))
    for counts in [(1, 1), (3, 1), (1, 3), (2, 2)]:
        x, y = (torch.randn(count, 8, 3, 3) for count in counts)
        assert_close(fast(x, y), model(x, y))


@dataclasses.dataclass
class Batch:
    maps: dict
    note: str


def test_arguments_and_results_keep_their_structure():
    Pair = collections.namedtuple("Pair", "y shape")

    def call(layer, batch, *, extra=None, rows=1):
        y = layer(batch.maps["x"])[:, :, :rows]
        maps = collections.OrderedDict(b=y, a=Pair(y + 1, y.shape))
        return Batch(maps, batch.note), [extra, y.size(3) / 2, layer.bias, torch.ones(2)]

    fast = optimize(model := Function(call, conv()))
    for rows, x in enumerate(inputs(), 1):
        got, wanted = (it(Batch({"x": x}, "hi"), rows=rows) for it in (fast, model))
        assert type(got[0]) is Batch and got[0].note == "hi" and list(got[0].maps) == ["b", "a"]
        assert type(got[0].maps["a"].shape) is torch.Size and type(got[0].maps["b"]) is torch.Tensor
        assert_close((got[0].maps, got[1]), (wanted[0].maps, wanted[1]))
        got[1][3].zero_()
    assert len(explain(fast).compiled[""]) == 1


def test_an_argument_that_is_changed_in_place_is_changed_once():
    model = Function(lambda layer, x: layer(x.mul_(2).relu_()), conv())
    fast = optimize(model)
    for x in inputs():
        ours, theirs = x.clone(), x.clone()
        assert_close((fast(ours), ours), (model(theirs), theirs))
    assert compiled(fast) == {""}


def test_writes_through_views_reach_every_other_view():
    def call(first, second, x):
        x[:, 0].neg_()
        y = first(x)
        left, right = y.chunk(2, 1)
        row = y[0].transpose(0, 1)[: x.size(2) - 1]
        left[..., 1:] += 2
        right.data.mul_(left)
        y[1:, ::3] *= -1
        return second(y), row * 1, left

    fast = optimize(model := Function(call, conv(), conv()))
    for x in inputs():
        ours, theirs = x.clone(), x.clone()
        assert_close((fast(ours), ours), (model(theirs), theirs))
    assert compiled(fast) == {""}


def written_copy(layer, x):
    y = layer(x)
    rows = y.permute(0, 2, 3, 1).reshape(-1, 8)
    rows[:, :2] = rows[:, :2].sigmoid()
    return rows, y * 1


@pytest.mark.parametrize(
    "call, whole",
    [
        (written_copy, False),
        (lambda layer, x: layer(x) + x[:, :2].contiguous().sigmoid_().sum(), False),
        (lambda layer, x: (y := layer(x), z := y[:, :2].flatten(), y.relu_(), z * 1)[3], False),
        (lambda layer, x: layer(x)[:, :2].contiguous().sigmoid_(), True),
    ],
)
def test_a_copy_that_is_a_view_at_another_size_may_be_written(call, whole):
    fast = optimize(model := Function(call, conv()))
    for count in (2, 1):
        ours = torch.randn(count, 8, 3, 4)
        theirs = ours.clone()
        assert_close((fast(ours), ours), (model(theirs), theirs))
    assert ("" in compiled(fast)) == whole


def test_a_caught_division_by_zero_is_a_branch():
    def call(layer, x, count):
        try:
            return layer(x) * (1 / count)
        except ZeroDivisionError:
            return layer(x)

    fast = optimize(model := Function(call, conv()))
    for count in (0, 2):
        assert_close(fast(X, count), model(X, count))


def test_a_size_has_the_methods_of_a_number():
    fast = optimize(model := Function(lambda layer, x: layer(x) * x.size(2).bit_length(), conv()))
    for x in inputs():
        assert_close(fast(x), model(x))
    assert compiled(fast) == {"layers.0"} and "one fixed size" in explain(fast).left[""]


def test_selections_without_branches_stay_in_the_trace():
    def call(first, second, x):
        y = first(x)
        best = y.mean((0, 2, 3)).topk(3).indices
        return second(y[:, best]), y[y > 1]

    fast = optimize(model := Function(call, conv(), conv(3)))
    for x in inputs():
        assert_close(fast(x), model(x))
    assert compiled(fast) == {""} and "PyTorch runs 1 topk" in explain(fast)


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_three_unique_values_are_not_taken_for_three_results(unique):
    model = Function(lambda layer, x, labels: (layer(x), unique(labels)), conv())
    fast, x = optimize(model), next(iter(inputs()))
    for labels in ([4, 5, 6, 6], [4, 4, 6, 6]):
        labels = torch.tensor(labels, device=x.device)
        assert_close(fast(x, labels), model(x, labels))


def test_bad_input_raises_pytorchs_error_and_is_forgotten():
    fast = optimize(model := nn.Sequential(conv(), nn.ReLU()).eval())
    for x in inputs():
        with pytest.raises(RuntimeError, match="expected input.* to have 8 channels"):
            fast(torch.randn(1, 5, 4, 4))
        assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y,
        lambda y: y[:, :3],
        lambda y: y.permute(0, 2, 3, 1),
        lambda y: y.transpose(2, 3) * 2,
        lambda y: y.mean(1, True).expand(-1, 4, -1, -1),
        lambda y: y.flatten(2).transpose(1, 2).contiguous(),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_are_plain_tensors_with_eagers_strides(finish, layout):
    fast = optimize(model := Function(lambda layer, x: finish(layer(x)), conv()))
    for shape in [(1, 8, 1, 1), (2, 8, 5, 6), (3, 8, 4, 2)]:
        x = torch.randn(shape).to(memory_format=layout)
        got, wanted = fast(x), model(x)
        assert_close(got, wanted)
        assert type(got) is torch.Tensor and (shape[0] == 1 or got.stride() == wanted.stride())
    assert compiled(fast) == {""}


def test_a_map_between_two_parts_may_be_exported_and_written():
    def call(first, second, x):
        y = first(x * x.max().item())
        shared, address = torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)), y.data_ptr()
        rows = torch.Tensor(y).view(2, -1).sum(1)
        shared[:, 0] = 7
        assert y.data_ptr() == address and y.is_contiguous()
        return second(y), rows, shared

    fast = optimize(model := Function(call, conv(), conv()))
    for x in inputs():
        assert_close(fast(x), model(x))
    assert compiled(fast) == {"layers.0", "layers.1"}


def test_objects_keep_their_identity():
    def call(layer, x, meta, again):
        both = [layer(x)]
        return both, both, meta, meta is again and x.float() is x, names, layer.bias

    names, meta = ["cat"], {"scale": 2.0}
    fast = optimize(model := Function(call, conv()))
    for again in (meta, dict(meta), meta):
        got = fast(*inputs(4), meta, again)
        assert got[0] is got[1] and got[2] is meta and got[3] is (again is meta)
        assert got[4] is names and got[5] is model.layers[0].bias
    assert compiled(fast) == {""}


def test_an_argument_may_be_part_of_the_state():
    def call(layer, x, box):
        return layer(x) * (2 if box is own else 3)

    own = [1.0]
    fast = optimize(model := Function(call, conv()))
    for box in ([1.0], own, [1.0]):
        assert_close(fast(X, box), model(X, box))


@pytest.mark.parametrize("values", [(0.0, -0.0), (True, 1), (1, 1.0), (math.nan, math.nan, 1.0)])
def test_equal_numbers_of_other_kinds_are_told_apart(values):
    def call(layer, x, value):
        return layer(x), torch.full([1], value), 1 / torch.full([1], value), type(value) is int

    fast = optimize(model := Function(call, conv()))
    for value in values:
        assert_close(fast(X, value), model(X, value))


def test_any_strides_give_the_same_result():
    fast = optimize(model := nn.Sequential(conv(), nn.ReLU()).eval())
    x = torch.randn(2, 16, 7, 9)
    last = x[:, :8].contiguous(memory_format=torch.channels_last)
    for view in (
        x[:, ::2],
        x[:, 1:9].transpose(2, 3),
        last,
        x[:1, :8].expand(3, -1, -1, -1),
        x[0, :8],
    ):
        assert_close(fast(view), model(view))
    assert fast(last).stride() == model(last).stride()


def test_threads_share_a_model():
    fast, wrong = optimize(model := nn.Sequential(conv(), nn.ReLU(), conv()).eval()), []

    def work(side):
        with torch.inference_mode():
            for x in inputs(*[side] * 20):
                if not torch.allclose(fast(x), model(x), atol=1e-5):
                    wrong.append(side)

    threads = [threading.Thread(target=work, args=(side,)) for side in range(3, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and len(explain(fast).compiled[""]) == 1


def test_tensors_that_share_memory_still_do():
    def call(layer, a, b):
        y = layer(a.mul_(2) + b)
        return y, y.flatten(2)[:, 1:]

    fast = optimize(model := Function(call, conv()))
    for pair in (lambda x: (x, x + 1), lambda x: (x, x), lambda x: (x, x[:])):
        (x,) = inputs(4)
        got, wanted = fast(*pair(x.clone())), model(*pair(x.clone()))
        got[0].relu_(), wanted[0].relu_()
        assert_close(got, wanted)
    assert "" in compiled(fast)


def test_a_caught_error_is_a_branch():
    def call(layer, x):
        try:
            return F.max_pool2d(layer(x), 8)
        except RuntimeError:
            return x

    assert_left(Function(call, conv()), "a trace cannot follow (test_tracing.py:")


def test_attention_serves_every_length():
    def call(project, x):
        rows = x.flatten(2).transpose(1, 2)
        heads = rows.view(len(x), -1, 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return project(mixed.reshape(*rows.shape[:2], -1))

    fast = optimize(model := Function(call, nn.Linear(8, 8)))
    fast(inputs()[0])
    with nothing_compiles():
        for x in inputs():
            assert_close(fast(x), model(x))


def test_a_string_for_each_image_leads_to_the_submodules():
    fast = optimize(Function(lambda layer, x, meta: layer(x), conv()))
    for i in range(6):
        fast(inputs()[0], {"path": f"{i}.jpg"})
    assert [len(plans) for plans in explain(fast).compiled.values()] == [3, 1]
