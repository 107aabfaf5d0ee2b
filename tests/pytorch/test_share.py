"""What `explain` and `optimize` say of how much is compiled."""

import copy
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_harness import Function, X, assert_close, conv, network

from detfuse.torch import explain, optimize
from detfuse.torch.twin import sessions


class Untraceable(nn.Module):
    def __init__(self, filters):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(filters, 8, 3, 3))
        self.eval()

    def forward(self, x):
        time.time()
        return F.conv2d(x, self.weight, padding=1)


def side_by_side(*layers):
    return Function(lambda *args: [it(args[-1]) for it in args[:-1]], *layers)


def attend(layer, x):
    rows = x.flatten(2).permute(2, 0, 1)
    return layer(rows, rows + 1, rows)[0]


@pytest.mark.filterwarnings("ignore:detfuse")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("exclude", [(), "layers.0"])
@pytest.mark.parametrize(
    "call, layer",
    [
        (lambda layer, x: layer(x), conv(8, 4, stride=2, groups=2)),
        (lambda layer, x: layer(x), nn.ConvTranspose2d(8, 4, 3, 2)),
        (lambda layer, x: layer(x), nn.Linear(7, 5)),
        (lambda layer, x: layer(x) @ x.mT, conv()),
        (lambda layer, x: torch.einsum("...chw,...dhw->...cd", layer(x), x), conv()),
        (lambda layer, x: F.conv1d(layer(x).flatten(2), torch.ones(3, 8, 2)), conv()),
        (attend, nn.MultiheadAttention(8, 2)),
    ],
)
def test_the_multiply_adds_are_those_that_pytorch_counts(call, layer, exclude, mode):
    fast = optimize(model := Function(call, layer), exclude)
    with FlopCounterMode(display=False) as counter:
        model(X)
    with mode():
        assert_close(fast(X), model(X))
    assert 2 * sessions[id(fast)].meter.total == counter.get_total_flops()


def test_the_share_comes_first_and_what_is_left_is_ranked():
    fast = optimize(side_by_side(Untraceable(1), conv(8, 16), Untraceable(3)))
    assert explain(fast).share is None
    fast(X)
    report = explain(fast)
    assert report.share == 0.8 and report.startswith(
        "80% of the model's multiply-adds are compiled"
    )
    assert list(report.left) == ["layers.2", "layers.0", ""]
    assert "layers.2 [Untraceable], 15%: it calls time.time" in report


def test_one_plan_is_counted_at_each_size_that_it_serves():
    model = Function(
        lambda a, b, x: (a(x), a(x[:, :, :3].contiguous()), b(x)), conv(), Untraceable(8)
    )
    (fast := optimize(model))(X)
    assert explain(fast).share == 0.6


@pytest.mark.filterwarnings("ignore:detfuse")
def test_the_share_follows_a_change():
    fast = optimize(model := network())
    with torch.enable_grad():
        fast(X)
    assert explain(fast).share == 0
    fast(X)
    assert explain(fast).share == 1
    model[0][0].register_forward_hook(lambda *args: None)
    fast(X), fast(X)
    assert explain(fast).share == 0.5


@pytest.mark.parametrize(
    "model, options, words",
    [
        (Untraceable(8), {}, "since nothing is compiled"),
        (nn.ReLU().eval(), {}, "since nothing is compiled"),
        (side_by_side(Untraceable(12), conv(8, 4)), {}, "since 25% of its multiply-adds"),
        (side_by_side(Untraceable(4), conv(8, 12)), {}, None),
        (side_by_side(conv(8, 12), conv(8, 4)), {"exclude": "layers.0"}, None),
        (conv().train(), {}, "training mode"),
    ],
)
def test_one_warning_tells_when_little_is_compiled(model, options, words):
    fast = optimize(model, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            fast(X)
    assert [(words in str(it.message), it.filename) for it in said] == [(True, __file__)] * bool(
        words
    )


def test_explain_follows_a_copy_that_a_framework_calls():
    fast = optimize(network())
    predictor = copy.deepcopy(fast)
    predictor(X)
    assert explain(fast).share == 1 and "its latest copy" in explain(fast)
    assert list(explain(fast).compiled) == [""]


@pytest.mark.filterwarnings("error:detfuse")
@pytest.mark.parametrize("exclude, share", [((), 1), ("body.1", 0.5)])
def test_a_copy_that_a_method_makes_is_compiled_at_once(exclude, share):
    class Wrapper(nn.Module):
        def predict(self, x):
            return copy.deepcopy(self.body)(x)

    model = Wrapper()
    model.body = network()
    fast = optimize(model.eval(), exclude)
    assert_close(fast.predict(X), model.predict(X))
    assert explain(fast).share == share


def test_no_exception_of_a_trace_is_shown():
    def call(layer, x):
        return layer(x) * x.shape[2].to_bytes(1, "big")[0]

    fast = optimize(model := Function(call, conv()))
    assert_close(fast(X), model(X))
    assert "Error" not in explain(fast) and "(test_share.py:" in explain(fast).left[""]


def test_a_compiled_function_inside_a_counted_call_is_still_compiled():
    graphs = []
    inner = torch.compile(
        lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    fast = optimize(model := Function(lambda layer, x: inner(layer(x)), conv()))
    fast(X), fast(X)
    count = len(graphs)
    assert_close(fast(X), model(X))
    assert len(graphs) == count > 0


def test_a_method_that_makes_many_calls_is_not_counted_to_its_end():
    class Looping(nn.Sequential):
        def process(self, frames):
            return [self(it) for it in frames]

    fast = optimize(Looping(conv()).eval())
    fast.process([X] * 100)
    assert sessions[id(fast)].meter.calls == 64 and explain(fast).share == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("method", ["export", "forward"])
def test_a_counted_call_may_trace_and_run_torchscript(method):
    class Exporting(nn.Module):
        def export(self, x):
            self.traced = [torch.jit.trace(lambda x: self.body(x).view(x.shape[0], -1) * 2, x)]
            return self.traced[0](x + 1)

        forward = export

    model = Exporting().eval()
    model.body = network().requires_grad_(False)
    assert_close(getattr(optimize(model), method)(X), model.body(X + 1).flatten(1) * 2)


@pytest.mark.filterwarnings("ignore")
def test_a_counted_call_leaves_an_encoder_its_fused_kernels():
    def call(encoder, x, mask):
        time.time()
        return encoder.forward(x, src_key_padding_mask=mask)

    model = Function(
        call, nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    )
    args = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[2], [4]])
    assert_close(optimize(model)(*args), model(*args))


@pytest.mark.filterwarnings("ignore:detfuse")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_layer_that_no_mode_sees_is_counted_by_its_weights():
    volume = torch.jit.script(nn.Conv3d(2, 4, 1).eval())
    fast = optimize(
        Function(lambda a, b, x: (a(x), b(x[None]), time.time())[:2], conv(8, 1, 1), volume)
    )
    fast(X)
    assert explain(fast).share == (2 * 8 * 42) / (2 * 8 * 42 + 8 * 8 * 42)


@pytest.mark.filterwarnings("ignore:detfuse")
def test_what_a_compiled_module_leaves_is_ranked_too():
    def call(first, second, third, x):
        return first(x), second(x), third(x.flatten(2))

    fast = optimize(Function(call, conv(8, 1, 1), conv(8, 3, 1), nn.Conv1d(8, 6, 1)), "layers.1")
    fast(X)
    assert explain(fast).splitlines()[-2:] == [
        "  conv1d in (the model) [Function], 60%: detfuse has no such op",
        "  layers.1 [Conv2d], 30%: it is excluded",
    ]


@pytest.mark.filterwarnings("ignore:detfuse")
def test_the_obstacles_of_an_earlier_call_are_forgotten():
    fast = optimize(network())
    with torch.enable_grad():
        fast(X)
    assert "0" in explain(fast).left
    fast(X)
    assert not explain(fast).left
