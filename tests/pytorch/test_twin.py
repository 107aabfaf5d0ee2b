"""The original and the optimized model are one state, with two ways to call it."""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import subprocess
import sys
import time
import weakref
from pathlib import Path
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch_harness import Function, X, assert_close, compiled, conv, network, nothing_compiles

from detfuse.torch import explain, optimize

SAVED = Path(__file__).parents[1] / "samples/torch-save-1/model.pt"


class Detector(nn.Module, abc.ABC):
    def __init__(self, gain=1.0):
        super().__init__()
        self.conv, self.norm, self.gain = conv(), nn.BatchNorm2d(8), gain
        self.norm.running_var.fill_(0.25)
        self.eval()

    def forward(self, x):
        return self.norm(self.conv(x)) * self.gain

    def forward_fused(self, x):
        return self.conv(x) * self.gain

    def fuse(self):
        """As ultralytics does it."""
        self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
        del self.norm
        self.forward = self.forward_fused
        return self

    def features(self, x):
        return self.conv(x)


def convs_in_pytorch(call):
    with torch.profiler.profile() as profile:
        call()
    return sum(it.name == "aten::convolution" for it in profile.events())


def wrap_forward(model):
    inner = model.forward
    model.forward = lambda x: inner(x) + 1


def fold_into_parameters(model):
    """As mmcv does it."""
    fused = nn.utils.fuse_conv_bn_eval(model.conv, model.norm)
    model.conv.weight, model.conv.bias, model.norm = fused.weight, fused.bias, nn.Identity().eval()


def patch_forward(model):
    inner = model.forward.__func__
    model.forward = MethodType(functools.wraps(inner)(lambda self, x: inner(self, x) + 1), model)


EDITS = {
    "patched": patch_forward,
    "fuse": lambda model: model.fuse(),
    "fold": fold_into_parameters,
    "head": lambda model: setattr(model, "norm", conv(8, 3)),
    "attribute": lambda model: setattr(model, "gain", 2.0),
    "vars": lambda model: vars(model).update(gain=3.0),
    "bound": lambda model: setattr(model, "forward", model.features),
    "wrapped": wrap_forward,
    "class": lambda model: setattr(model, "__class__", Features),
    "prune": lambda model: prune.remove(prune.l1_unstructured(model.conv, "weight", 9), "weight"),
    "parametrize": lambda model: parametrizations.orthogonal(model.conv).eval(),
    "double": lambda model: model.double().float(),
}


class Features(Detector):
    forward = Detector.features


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("through_twin", [False, True])
def test_an_edit_of_either_is_an_edit_of_both(name, through_twin):
    fast = optimize(model := Detector())
    reference = copy.deepcopy(model)
    fast(X)
    for it in (fast if through_twin else model, reference):
        torch.manual_seed(1)
        EDITS[name](it)
    for call in (fast, fast.forward, model):
        assert_close(call(X), reference(X))
    assert list(fast.state_dict()) == list(reference.state_dict())
    assert convs_in_pytorch(lambda: fast(X)) == 0
    if name != "wrapped":  # There the user has put the optimized forward into the model.
        assert convs_in_pytorch(lambda: model(X)) > 0


def test_the_original_is_left_as_it_was():
    model = Detector()
    before = [dict(vars(it)) for it in model.modules()]
    fast = optimize(model)
    model(X)
    assert "Nothing is compiled yet" in explain(fast)
    fast(X)
    assert compiled(model) == {""} and before == [vars(it) for it in model.modules()]
    assert vars(fast) is vars(model) and fast.conv is model.conv
    assert isinstance(fast, Detector) and fast.__class__ is Detector and repr(fast) == repr(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.eval() is fast.fuse() is fast and type(type(fast)(2.0)) is Detector


def test_the_models_own_methods_reach_compiled_code():
    fast = optimize(model := Detector())
    assert_close(fast.features(X), model.features(X))
    assert_close(fast.forward(X), model(X))
    assert compiled(fast) == {"", "conv"} and compiled(fast.conv) == {"conv"}
    assert convs_in_pytorch(lambda: (fast.features(X), fast.forward(X))) == 0


def test_a_copy_that_a_method_makes_is_compiled_and_a_passing_module_is_not():
    class Wrapper(Detector):
        def predict(self, x):
            if "copy" not in vars(self):
                vars(self)["copy"] = copy.deepcopy(self.conv)
            return nn.Conv2d(8, 1, 1).eval()(self.copy(x))

    fast = optimize(Wrapper())
    fast.predict(X), fast.predict(X)
    with nothing_compiles():
        assert convs_in_pytorch(lambda: fast.predict(X)) == 1


def test_a_twin_may_be_a_submodule():
    model = network()
    outer = nn.Sequential(optimize(model[0]), model[1]).eval()
    for call in (outer, optimize(outer), copy.deepcopy(outer), pickle.loads(pickle.dumps(outer))):
        assert_close(call(X), model(X))
    assert convs_in_pytorch(lambda: outer(X)) == 1


@pytest.mark.filterwarnings("ignore:detfuse")
@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
def test_a_hook_behind_a_flag_is_installed_once(order):
    class Hooking(Detector):
        def forward(self, x):
            if not hasattr(self, "seen"):
                self.seen = []
                self.conv.register_forward_hook(lambda *args: self.seen.append(1))
            return self.conv(x)

    models = (model := Hooking()), optimize(model)
    for i in order:
        models[i](X)
    assert len(model.seen) == 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_optimized_and_follows_its_own_state(duplicate):
    fast = optimize(model := Detector(), exclude="norm")
    wanted, other = fast(X), duplicate(fast)
    other.gain = 2.0
    assert_close((other(X), fast(X)), (wanted * 2, wanted))
    assert compiled(other) == {""} and list(explain(other).left) == ["norm"]
    model.conv.weight.zero_()
    assert_close(other(X), wanted * 2 if duplicate is copy.deepcopy else model(X) * 2)


@pytest.mark.parametrize("start", ["twin", "original"])
def test_a_model_that_leads_back_to_its_twin_can_be_copied(start):
    fast = optimize(model := Detector())
    model.helpers = [fast]
    other = copy.deepcopy(fast if start == "twin" else model).helpers[0]
    assert_close(other(X), model(X))
    assert other.helpers[0] is other and compiled(other) == {""} and other.conv is not model.conv


@pytest.mark.filterwarnings("ignore:detfuse")
def test_a_hook_finds_its_module_in_a_table_of_the_twins():
    fast, seen = optimize(Detector()), []
    names = {module: name for name, module in fast.named_modules()}
    for module in names:
        module.register_forward_hook(lambda module, *_: seen.append(names[module]))
    fast(X)
    assert seen == ["conv", "norm", ""]


def test_the_twins_class_has_no_state_and_no_finalizer_of_its_own():
    class Closing(Detector):
        def __del__(self):
            self.gain = 0

    fast = optimize(model := Closing())
    type(fast).limit = 3
    del fast
    gc.collect()
    assert (Closing.limit, model.gain) == (3, 1)


def test_a_saved_model_loads_without_detfuse(tmp_path):
    fast = optimize(model := network())
    torch.save({"fast": fast, "model": model, "x": X, "y": fast(X)}, tmp_path / "saved.pt")
    program = """
import sys, torch
sys.modules["detfuse"] = None
saved = torch.load("saved.pt", weights_only=False)
assert saved["fast"] is saved["model"] and type(saved["fast"]) is torch.nn.Sequential
torch.testing.assert_close(saved["fast"](saved["x"]), saved["y"], atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_model_that_a_release_saved_still_runs():
    saved = torch.load(SAVED, weights_only=False)
    fast = saved["model"]
    assert_close(fast(saved["input"]), saved["output"])
    assert compiled(fast) == {""} and list(explain(fast).left) == ["1"]
    with torch.autocast("cpu"), pytest.warns(match="autocast"):  # It has kept its precision.
        fast(saved["input"])
    torch.save(fast, file := io.BytesIO())
    assert b"detfuse" not in file.getvalue()
    assert_close(copy.deepcopy(fast)(saved["input"]), saved["output"])


def test_a_replica_runs_on_its_own_weights():
    replica = optimize(conv())._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(8, 8, 3, 3), None
    assert type(replica) is nn.Conv2d and not replica(X).any()


def test_optimizing_again_starts_afresh():
    again = optimize(optimize(model := network(), exclude="0"))
    assert_close(again(X), model(X))
    assert compiled(again) == {""} and not explain(again).left


def test_a_model_that_is_dropped_is_freed():
    fast = optimize(Function(lambda layer, x: layer(x), conv()))
    fast(X)
    weight = weakref.ref(fast.layers[0].weight)
    del fast
    gc.collect()
    assert weight() is None


def test_a_container_that_cannot_be_called_is_pointed_out():
    with pytest.warns(match="Optimize each of its modules"):
        optimize(nn.ModuleDict({"backbone": conv()}))


def test_a_slice_that_each_call_makes_leaves_its_modules_to_be_compiled():
    class Slicing(nn.Sequential):
        def forward(self, x):
            time.time()
            return nn.Sequential(*list(self)[:1])(x)

    fast = optimize(Slicing(conv(), conv()).eval())
    fast(X)
    with nothing_compiles():
        assert convs_in_pytorch(lambda: fast(X)) == 0
