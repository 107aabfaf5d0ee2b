"""Whatever Python a module runs, the optimized model gives the same result."""

import collections
import concurrent.futures
import cProfile
import dataclasses
import io
import itertools
import random
import threading
import types
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from markupsafe import _speedups
from torch import nn
from torch_harness import Function, assert_close, compiled, conv, nothing_compiles

from detfuse.torch import explain, optimize

GAIN = 1.0
CALLS = 0


def inputs(*sides):
    return [torch.randn(2, 8, side, side + 1) for side in sides or (6, 9, 4)]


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


@torch.jit.script
def scripted(x):
    return x.view(-1) * 2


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
        (lambda layer, x: layer(x) + torch.from_numpy(np.ones(1, "f")), "cannot be traced"),
        (through_a_reshape, "through a view"),
    ],
)
def test_what_a_trace_cannot_stand_for_is_left(call, words):
    assert_left(Function(call, conv()), words)


def extension(x):
    """MarkupSafe has one, and comes with PyTorch. A real one would read the tensor's memory."""
    _speedups._escape_inner("a")
    return x * x.is_contiguous()


@pytest.mark.parametrize("foreign", [scripted, extension, torch.jit.script(nn.Flatten().eval())])
@pytest.mark.parametrize("branches_first", [False, True])
def test_foreign_code_is_not_traced_and_gets_contiguous_maps(foreign, branches_first):
    def call(layer, x):
        return foreign(layer(x if not branches_first or x.max() > 0 else -x))

    assert_left(Function(call, conv()), "values" if branches_first else "it calls")


class Counting(nn.Module):
    total = 0

    def __init__(self, where):
        super().__init__()
        self.conv, self.where, self.count, self.seen = conv(), where, 0, []
        self.register_buffer("steps", torch.zeros(1))
        self.eval()

    def forward(self, x):
        global CALLS
        if self.where == "attribute":
            self.count += 1
        elif self.where == "list":
            self.seen.append(x)
        elif self.where == "buffer":
            self.steps.view(-1).add_(1)
        elif self.where == "class":
            Counting.total += 1
        else:
            CALLS += 1
        return self.conv(x) * (self.count + len(self.seen) + self.steps + Counting.total + CALLS)


@pytest.mark.parametrize("where", ["attribute", "list", "buffer", "class", "global"])
def test_a_side_effect_happens_once_in_each_call(where):
    global CALLS
    CALLS = Counting.total = 0
    fast = optimize(model := Counting(where))
    for count, x in enumerate(inputs(), 1):
        assert_close(fast(x), model.conv(x) * count)
    assert "changes its own" in explain(fast).left[""] and compiled(fast) == {"conv"}


def test_printing_goes_on(capsys):
    fast = optimize(Function(lambda layer, x: print("here") or layer(x), conv()))
    for x in inputs():
        fast(x)
    assert capsys.readouterr().out == "here\n" * 3


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_random_numbers_are_drawn_as_before(draw):
    def run(model):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        return [model(torch.ones(1, 8, 3, 3)) for _ in range(3)]

    model = Function(lambda layer, x: layer(x) * draw(), conv())
    assert_close(run(optimize(model)), run(model))


def test_a_cache_that_the_first_call_fills_does_no_harm():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scaled = nn.Parameter(torch.randn(8, 8, 1, 1)), None

        def forward(self, x):
            if self.scaled is None:
                self.scaled = self.weight / float(x.size(1))
            return F.conv2d(x, self.scaled)

    fast = optimize(model := Lazy().eval())
    fast(inputs()[0])
    with nothing_compiles():
        for x in inputs():
            assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


def test_attributes_closures_and_globals_take_effect():
    global GAIN
    shift, table = 0, {"power": [1]}
    settings = collections.namedtuple("Settings", "inner")(type("Inner", (), {})())
    settings.inner.slope = 0.5

    def helper(y):
        return y * GAIN

    def call(layer, x):
        return F.leaky_relu(helper(layer(x)) + shift, settings.inner.slope) * table["power"][0]

    model, (x, *_) = Function(call, conv()), inputs()
    fast = optimize(model)

    def check():
        for _ in range(2):
            assert_close(fast(x), model(x))
        assert compiled(fast) == {""}

    check()
    GAIN = 3.0
    check()
    shift = 2
    check()
    table["power"][0] = -1
    check()
    settings.inner.slope = 0.1
    check()
    fast.layers[0].stride = model.layers[0].stride = (2, 2)
    check()
    fast.layers[0] = model.layers[0] = conv(8, 3)
    check()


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


def test_selections_without_branches_stay_in_the_trace():
    def call(first, second, x):
        y = first(x)
        best = y.mean((0, 2, 3)).topk(3).indices
        return second(y[:, best]), y[y > 1]

    fast = optimize(model := Function(call, conv(), conv(3)))
    for x in inputs():
        assert_close(fast(x), model(x))
    assert compiled(fast) == {""} and "PyTorch runs 1 topk" in explain(fast)


def test_bad_input_raises_pytorchs_error_and_is_forgotten():
    fast = optimize(model := nn.Sequential(conv(), nn.ReLU()).eval())
    for x in inputs():
        with pytest.raises(RuntimeError, match="expected input.* to have 8 channels"):
            fast(torch.randn(1, 5, 4, 4))
        assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.view(-1),
        lambda y: torch.cat([y, y]).view(-1),
        lambda y: y.relu_().view(2, -1) + y.view(2, -1),
        lambda y: torch.tensor(y.stride()),
        lambda y: torch.from_numpy(y.numpy().ravel("K")),
        lambda y: (torch.save(y, file := io.BytesIO()), torch.load(io.BytesIO(file.getvalue())))[1],
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_channels_last_map_turns_contiguous_when_pytorch_reads_it(use, mode):
    fast, (x,) = optimize(model := nn.Sequential(conv()).eval()), inputs(5)
    with mode():
        y = fast[0](x)
        assert y.shape == (2, 8, 5, 6) and y.is_contiguous(memory_format=torch.channels_last)
        assert_close(use(y), use(model[0](x)))
    assert type(y) is torch.Tensor and fast(x).is_contiguous()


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


def test_a_profiler_survives_a_trace():
    fast, plain_len = optimize(conv()), len
    with cProfile.Profile() as profile:
        fast(inputs()[0])
        zlib.adler32(b"")
    assert any("adler32" in str(entry.code) for entry in profile.getstats())
    assert compiled(fast) == {""} and len is plain_len


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1


SETTINGS = types.ModuleType("settings")


@pytest.mark.parametrize(
    "holder, read, write",
    [
        (None, lambda _: SETTINGS.gain, lambda _, it: setattr(SETTINGS, "gain", it)),
        (np.ones(2), lambda it: float(it[1]), np.ndarray.fill),
        (Slotted(), lambda it: it.gain, lambda holder, it: setattr(holder, "gain", it)),
        (collections.deque(maxlen=1), lambda it: it[0], collections.deque.append),
    ],
)
def test_state_in_other_holders_takes_effect(holder, read, write):
    fast = optimize(model := Function(lambda layer, x: layer(x) * read(holder), conv()))
    for gain, x in enumerate(inputs(), 1):
        write(holder, gain)
        assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


def test_an_iterator_is_not_frozen():
    counter = itertools.count(1)
    fast = optimize(model := Function(lambda layer, x: layer(x) * next(counter), conv()))
    for count, x in enumerate(inputs(), 1):
        assert_close(fast(x), model.layers[0](x) * count)


def test_what_another_thread_does_during_a_trace_is_kept():
    jobs, draws = {}, []

    def elsewhere():
        jobs[len(jobs)] = draws.append(random.random())

    @torch.library.custom_op("tests::meanwhile", mutates_args=())
    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        pool.submit(elsewhere).result()
        return x.clone()

    op, (x,) = torch.ops.tests.meanwhile, inputs(4)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(elsewhere).result()
        sharing = optimize(Function(lambda layer, x: layer(op(x)) * (jobs is not None), conv()))
        apart = optimize(Function(lambda layer, x: layer(op(x)), conv()))
        sharing(x), apart(x)
    assert len(jobs) == len(draws) == len(set(draws)) and compiled(apart) == {""}
    assert "another thread" in explain(sharing).left[""]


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

    assert_left(Function(call, conv()), "raised")


def test_a_map_that_escapes_unseen_does_not_break_a_view():
    assert_left(
        Function(lambda layer, x: torch.Tensor(layer(x * x.max().item())).view(-1), conv()),
        "values",
    )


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
