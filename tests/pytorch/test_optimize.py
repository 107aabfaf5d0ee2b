"""Modes, hooks, options and exclusions."""

import copy
import os
import pty
import subprocess
import sys
import time
import types
import warnings
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_harness import Function, X, assert_close, compiled, conv, network, nothing_compiles
from torchvision import ops

import detfuse
from detfuse._reports import progress
from detfuse.torch import explain, optimize
from detfuse.torch.options import Options
from detfuse.torch.program import Program


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [call() for _ in range(3)]
    (warning,) = caught
    assert warning.filename == __file__
    return results[-1], str(warning.message)


def test_training_runs_the_original_code():
    fast, reference = optimize(model := network()), copy.deepcopy(model).train()
    fast(X)
    with nothing_compiles():
        result, message = said(lambda: fast.train()(X))
    assert_close(result, [reference(X) for _ in range(3)][-1], 0)
    assert "the model is in training mode" in message and "training" in explain(fast).left[""]
    assert_close(fast.eval()(X), reference.eval()(X))


def test_gradients_come_from_the_original_code():
    fast = optimize(model := network())
    fast(X)
    with torch.enable_grad():
        result, message = said(lambda: fast(X))
        got, wanted = (torch.autograd.grad(y.sum(), model[0][0].weight) for y in (result, model(X)))
        assert_close(got, wanted, 0)
        assert "gradients are needed" in message
        fast.requires_grad_(False)
        assert fast(X.clone().requires_grad_()).grad_fn and not fast(X).grad_fn
    assert "" not in explain(fast).left


@pytest.mark.parametrize("early", [False, True])
def test_hooks_run_once_in_each_call(early):
    fast, seen = optimize(model := network()), []
    if not early:
        fast(X)
    hook = fast[1][0].register_forward_hook(lambda _, args, y: seen.append(y.view(-1)) or y + 1)
    result, message = said(lambda: fast(X))
    assert len(seen) == 3 and "1.0 has forward hooks" in message and "0" in compiled(fast)
    assert_close(result, model(X))
    hook.remove()
    assert_close(fast(X), model(X))
    assert len(seen) == 4 and "" in compiled(fast)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("path", ["", "1", "1.0"])
@pytest.mark.parametrize("owner", ["instance", "class", "Module"])
def test_a_replaced_call_runs_once_in_each_call(owner, path, early):
    fast, seen = optimize(model := network()), []
    module, plain = model.get_submodule(path), nn.Module._call_impl
    if not early:
        fast(X)

    def call(self, *args):
        if self is not module:
            return plain(self, *args)
        seen.append(1)
        return plain(self, *args) + 1

    target = {"instance": module, "class": type(module), "Module": nn.Module}[owner]
    replacement = types.MethodType(call, module) if owner == "instance" else call
    with mock.patch.object(target, "_call_impl", replacement):
        assert_close([fast(X), fast(X), fast.forward(X)], [model(X), model(X), model.forward(X)])
        assert len(seen) == (6 if path else 4) and "replaced" in explain(fast).left[path]
        assert owner != "instance" or {"", "0"} & compiled(fast)
    assert_close(fast(X), model(X))


def test_a_replaced_call_also_runs_under_torch_compile():
    fast = optimize(model := network())
    model._call_impl = lambda x: model.forward(x) + 1
    assert_close(torch.compile(lambda x: fast(x), backend="eager")(X), model(X))


def test_a_mode_that_follows_the_calls_of_modules_sees_them_all():
    """NNCF finds each op's quantisers in this way."""
    calls = []

    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.conv2d and calls[-2:] == ["1", "1.0"] else result

    def followed(net, x):
        for path, it in net.named_modules():
            it._call_impl = lambda x, it=it, path=path: calls.append(path) or it.forward(x)
        with Doubling():
            result = net(x)
        for it in net.modules():
            del it._call_impl
        return result

    model = Function(followed, net := network())
    assert_close(optimize(model)(X), model(X), 0)
    assert not torch.allclose(model(X), net(X))


@pytest.mark.parametrize("fault", ["compile", "run"])
def test_a_failure_is_told_once_with_its_cause(fault):
    fast = optimize(model := network())
    if fault == "run":
        fast(X)
    owner = Options if fault == "compile" else Program
    with mock.patch.object(owner, fault, side_effect=detfuse.Error("out of luck")):
        result, message = said(lambda: fast(X))
    assert_close(result, model(X), 0)
    assert "runs its original code" in message and "out of luck" in message
    with mock.patch.object(owner, fault, side_effect=detfuse.Error("out of luck")):
        again = copy.deepcopy(fast)
        assert said(lambda: again(X))[1].startswith('detfuse: the module "0.0" runs')


def test_bad_arguments_raise_as_they_would_with_no_warning():
    fast = optimize(network())
    fast(X)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="channels"):
        warnings.simplefilter("error")
        fast(X[:, :5])


def test_autocast_beside_a_precision_runs_the_original_code():
    fast = optimize(model := network(), precision="fp32")
    fast(X)
    with torch.autocast("cpu"):
        result, message = said(lambda: fast(X))
        assert_close(result, model(X), 0)
    assert "autocast" in message


def test_precision_is_for_gpus():
    model = network()
    on_cpu = optimize(model, precision="fp16")
    assert "computes in fp32" in said(lambda: on_cpu(X))[1]
    fast = optimize(model, precision="fp16", simulate="sm_80")
    assert_close(fast(X), model(X), 1e-2)
    assert "_conv_mma" in explain(fast, kernels=True)
    with pytest.raises(ValueError, match="must be one of fp32, tf32, fp16, bf16"):
        optimize(model, precision="half")


def test_a_rule_can_be_turned_off():
    model = network()
    for rules in ("conv_mma", iter(["cse", "conv_mma"])):
        fast = optimize(model, precision="fp16", simulate="sm_80", disable=rules)
        assert_close(fast(X), model(X), 1e-2)
        assert compiled(fast) == {""} and "_conv_mma" not in explain(fast, kernels=True)
    fast = optimize(model, disable="no-such-rule")
    assert "no-such-rule" in said(lambda: fast(X))[1]


@pytest.mark.parametrize(
    "exclude, paths",
    [
        ("0", {"0"}),
        (["*.1"], {"0.1", "1.1"}),
        (nn.ReLU, {"0.2", "1.2"}),
        ((nn.BatchNorm2d, "1"), {"0.1", "1"}),
    ],
)
def test_exclusions(exclude, paths):
    fast = optimize(model := network(), exclude)
    for _ in range(2):
        assert_close(fast(X), model(X))
    report = explain(fast)
    assert report.left == dict.fromkeys(paths, "it is excluded") and compiled(fast) == {""}


@pytest.mark.parametrize("held_in", ["list", "closure"])
def test_a_module_that_is_also_held_elsewhere_is_excluded_there_too(held_in):
    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = first, second = conv(), conv()
            self.stages = [first, second if held_in == "list" else lambda x: second(x)]

        def forward(self, x):
            return self.stages[1](self.stages[0](x))

    fast = optimize(model := Stages().eval(), "second")
    assert_close(fast(X), model(X))
    (plans,) = explain(fast).compiled.values()
    assert len(plans) == 1 and plans[0].count("conv, bias_add") == 1


def test_an_excluded_module_with_effects_runs_once_in_each_call():
    sums = []
    aside = Function(lambda layer, x: layer(x) * (sums.append(x.sum().item()) or 2), conv())
    fast = optimize(model := nn.Sequential(conv(), aside, conv()).eval(), "1")
    for count in range(1, 4):
        got = fast(X)
        assert len(sums) == 2 * count - 1
        assert_close(got, model(X))
    assert compiled(fast) == {"0", "2"}


def test_an_exclusion_holds_for_a_module_that_replaces_it():
    fast = optimize(model := network(), "1")
    fast(X)
    model[1] = conv()
    assert_close(fast(X), model(X))
    assert explain(fast).compiled[""][0].count("conv, bias_add") == 1


def test_a_tool_that_follows_ops_sees_them_all():
    def count(model):
        with FlopCounterMode(display=False) as counter:
            model(X)
        return counter.get_total_flops()

    fast = optimize(model := network())
    fast(X)
    assert count(fast) == count(model) > 0


def test_a_default_type_or_device_takes_effect():
    fast = optimize(model := Function(lambda layer, x: (layer(x), torch.ones(2)), conv()))
    with torch.device("cpu"):
        assert_close(fast(X), model(X))
    assert compiled(fast) == {""}
    with torch.device("meta"):
        assert fast(X)[1].is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(fast(X), model(X))
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_old_pytorch_is_named():
    program = "import torch; torch.__version__ = '2.1.2+cpu'; import detfuse.torch"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: detfuse.torch needs PyTorch 2.7" in run.stderr and "2.1.2" in run.stderr


def test_an_exclusion_that_matches_nothing_lists_near_names():
    model = nn.Sequential(OrderedDict(backbone=network(), mask_head=conv()))
    for exclude, near in [
        ("backbon.0", "'backbone.0'"),
        ("head", "'mask_head'"),
        (nn.Conv1d, "'Conv2d'"),
    ]:
        with pytest.raises(detfuse.InvalidError, match=f"no module to exclude.*are {near}"):
            optimize(model, exclude)
    with pytest.raises(TypeError, match="paths, patterns and classes"):
        optimize(model, [model.mask_head])


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.scores = conv(), conv(8, 18, 1)
        self.aside = ops.RoIAlign(2, 0.25, 2)

    def forward(self, x, rois, lists):
        x = self.stem(x)
        results = [self.aside(x, lists)]
        for boxes in (rois, lists):
            results.append(ops.roi_align(x, boxes, (3, 2), 0.5, aligned=True).relu())
            results.append(ops.ps_roi_align(self.scores(x), boxes, 3, 0.5, 2))
        return results


def test_roi_ops_with_both_forms_of_boxes_and_one_part_excluded():
    fast = optimize(model := Pools().eval(), exclude="aside")
    for counts in [(3, 2), (0, 5), (1, 0), (0, 0)]:
        lists = [torch.rand(n, 4).cumsum(1) * 5 + torch.tensor([0, 0, 1, 1]) for n in counts]
        args = X, ops._utils.convert_boxes_to_roi_format(lists), lists
        assert_close(fast(*args), model(*args))
    report = explain(fast)
    (plan,) = report.compiled[""]
    assert "2 roi_align" in report and "2 ps_roi_align" in report and '"aside' not in plan
    assert "PyTorch runs aside: it is excluded" in report and list(report.left) == ["aside"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("place", ["whole", "submodule", "original"])
def test_other_tracers_see_the_original_code(place):
    fast = optimize(model := network())
    fast(X)
    fast = {"whole": fast, "submodule": nn.Sequential(fast).eval(), "original": model}[place]
    has_torchscript = hasattr(torch.jit, "script")
    traced = [torch.jit.trace(fast, X), torch.jit.script(fast)] if has_torchscript else []
    for other in (
        *traced,
        torch.fx.symbolic_trace(fast),
        torch.export.export(fast, (X,)).module(),
        torch.compile(fast, backend="eager", fullgraph=True),
    ):
        assert_close(other(X * 2), model(X * 2))


def test_a_models_own_call_is_kept():
    class Doubling(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x) * 2

    fast = optimize(model := Doubling(conv()).eval())
    assert_close([fast(X), torch.compile(fast, backend="eager")(X)], [model(X)] * 2)
    assert compiled(fast) == {""}


def test_only_a_terminal_shows_progress(monkeypatch, capsys):
    def wait():
        with progress("compiling backbone"):
            time.sleep(0.8)

    wait()
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        wait()
        shown = b""
        while not shown.endswith(b"\r\x1b[K"):
            shown += os.read(screen, 999)
    assert b"compiling backbone" in shown
