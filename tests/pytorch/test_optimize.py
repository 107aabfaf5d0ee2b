"""Weights, modes, hooks, exclusions and copies."""

import copy
import inspect
import io
import os
import pty
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch_harness import Function, assert_close, compiled, conv, nothing_compiles
from torchvision import ops

import detfuse
from detfuse._reports import progress
from detfuse.torch import explain, optimize, weights
from detfuse.torch.program import Program
from detfuse.torch.target import Target

X = torch.randn(2, 8, 6, 7, generator=torch.Generator().manual_seed(0))


def network():
    def block():
        return nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU(inplace=True))

    model = nn.Sequential(block(), block())
    model(X)
    return model.eval()


def change_data(model, other):
    for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs)


@pytest.mark.parametrize(
    "load",
    [
        lambda model, other: model.load_state_dict(other.state_dict()),
        lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
        lambda model, other: model[1][0].weight[0, 0, 0, 1].add_(5),
        lambda model, other: setattr(model[0][0].weight, "data", other[0][0].weight.data),
        lambda model, other: model[0][1].running_var.mul_(2),
        change_data,
    ],
)
@pytest.mark.parametrize("into_original", [False, True])
def test_new_weights_take_effect(load, into_original):
    fast = optimize(model := network())
    before = fast(X)
    load(model if into_original else fast, network())
    assert not torch.allclose(model(X), before)
    assert_close(fast(X), model(X))
    assert list(fast.state_dict()) == list(model.state_dict()) and compiled(fast) == {""}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """There, no bytes of the weights can be looked at."""
    monkeypatch.setattr(weights, "_sample", lambda tensor: memoryview(b""))


def test_a_fused_optimizers_step_takes_effect(as_on_a_gpu):
    fast = optimize(model := network())
    fast(X)
    with torch.enable_grad():
        model(X).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    assert_close(fast(X), model(X))


def test_a_replica_runs_on_its_own_weights():
    replica = optimize(conv())._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(8, 8, 3, 3), None
    assert not replica(X).any()


def test_a_model_made_in_inference_mode(as_on_a_gpu):
    with torch.inference_mode():
        fast = optimize(model := network())
        for _ in range(2):
            assert_close(fast(X), model(X))
            fast.load_state_dict(network().state_dict())
    assert compiled(fast) == {""}


def test_the_original_is_left_as_it_was():
    fast = optimize(model := network())
    assert "Nothing is compiled yet" in explain(fast)
    model(X)
    assert not compiled(fast) and type(fast) is type(model)
    fast(X)
    assert compiled(model) == {""} and not any("forward" in vars(it) for it in model.modules())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)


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


@pytest.mark.parametrize("fault", ["compile", "run"])
def test_a_failure_is_told_once_with_its_cause(fault):
    fast = optimize(model := network())
    if fault == "run":
        fast(X)
    owner = Target if fault == "compile" else Program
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


def test_an_exclusion_that_matches_nothing_lists_near_names():
    model = nn.ModuleDict({"backbone": network(), "mask_head": conv()})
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
        self.stem, self.scores, self.calls = conv(), conv(8, 18, 1), []
        self.aside = Function(self.pool_aside, ops.RoIAlign(2, 0.25, 2))

    def pool_aside(self, pool, x, boxes):
        self.calls.append(x.view(-1).sum().item())
        return pool(x, boxes)

    def forward(self, x, rois, lists):
        x = self.stem(x)
        results = [self.aside(x, lists)]
        for boxes in (rois, lists):
            results.append(ops.roi_align(x, boxes, (3, 2), 0.5, aligned=True).relu())
            results.append(ops.ps_roi_align(self.scores(x), boxes, 3, 0.5, 2))
        return results


def test_roi_ops_with_both_forms_of_boxes_and_one_part_excluded():
    fast = optimize(model := Pools().eval(), exclude="aside")
    for count, counts in enumerate([(3, 2), (0, 5), (1, 0), (0, 0)], 1):
        lists = [torch.rand(n, 4).cumsum(1) * 5 + torch.tensor([0, 0, 1, 1]) for n in counts]
        args = X, ops._utils.convert_boxes_to_roi_format(lists), lists
        got = fast(*args)
        assert len(model.calls) == 2 * count - 1
        assert_close(got, model(*args))
    report = explain(fast)
    (plan,) = report.compiled[""]
    assert "2 roi_align" in report and "2 ps_roi_align" in report and '"aside' not in plan
    assert "PyTorch runs aside: it is excluded" in report and list(report.left) == ["aside"]


def test_a_model_that_a_release_saved_still_runs():
    saved = torch.load(
        Path(__file__).parents[1] / "samples/torch-save-1/model.pt", weights_only=False
    )
    fast = saved["model"]
    assert_close(fast(saved["input"]), saved["output"])
    assert compiled(fast) == {""} and list(explain(fast).left) == ["1"]
    assert fast.forward.settings.target.precision == "fp32"


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_has_its_own_weights(duplicate):
    fast = optimize(model := network(), exclude="1.1")
    wanted = fast(X)
    other = duplicate(fast)
    model[0][0].weight.zero_()
    assert_close(other(X), wanted)
    assert compiled(other) == {""} and "1.1" in explain(other).left


def test_optimizing_again_starts_afresh():
    again = optimize(optimize(model := network(), exclude="0"))
    assert_close(again(X), model(X))
    assert compiled(again) == {""} and not explain(again).left


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_tracers_see_the_original_code():
    fast = optimize(model := network())
    fast(X)
    for other in (
        torch.jit.trace(fast, X),
        torch.fx.symbolic_trace(fast),
        torch.export.export(fast, (X,)).module(),
        torch.compile(fast, backend="eager", fullgraph=True),
    ):
        assert_close(other(X * 2), model(X * 2))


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
