"""Whatever Python a module runs, its effects happen once in each call and its reads stay fresh."""

import collections
import configparser
import contextvars
import cProfile
import csv
import dataclasses
import enum
import functools
import io
import itertools
import logging
import os
import queue
import random
import sys
import threading
import time
import types
import warnings
import weakref
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from markupsafe import _speedups
from torch import nn
from torch_harness import Function, X, assert_close, compiled, conv, inputs, nothing_compiles

from detfuse.torch import explain, optimize
from detfuse.torch.capture.tracer import Tracer

GAIN = 1.0
CALLS = 0


# Reads


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1


class Hidden:
    """It keeps its attributes under other names, as frameworks' configs do."""

    def __getattribute__(self, name):
        return object.__getattribute__(self, "__dict__").get(f"_{name}", 1)

    def __setattr__(self, name, value):
        object.__setattr__(self, f"_{name}", value)


class Config(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Mode(enum.Enum):
    ONE, TWO, THREE = range(1, 4)

    def gain(self):
        return self.value * GAIN


def ini():
    parser = configparser.ConfigParser()
    parser["model"] = {}
    return parser


def closure():
    gain = 1
    return lambda: gain


def set_global(_, value):
    global GAIN
    GAIN = value


def attribute(make):
    return make, lambda it: getattr(it, "gain", 1), lambda it, value: setattr(it, "gain", value)


def item(make):
    return make, lambda it: float(it["gain"]), lambda it, value: it.update(gain=str(value))


def memoized():
    source = [1]
    function = functools.cache(lambda key: source[0])
    function.source = source
    return function


# How to make a holder, to read it and to write it.
HOLDERS = {
    "global": (list, lambda _: GAIN, set_global),
    "module": attribute(lambda: types.ModuleType("settings")),
    "namespace": attribute(types.SimpleNamespace),
    "slots": attribute(Slotted),
    "hidden": attribute(Hidden),
    "config": attribute(lambda: Config(gain=1)),
    "function": attribute(closure),
    "tensor's attribute": attribute(lambda: torch.ones(1)),
    "thread's own": attribute(threading.local),
    "class": attribute(lambda: type("Settings", (), {})),
    "base": (
        lambda: type("Settings", (type("Base", (), {}),), {})(),
        lambda it: getattr(it, "gain", 1),
        lambda it, value: setattr(type(it).__base__, "gain", value),
    ),
    "property": (
        lambda: type("Settings", (), {})(),
        lambda it: it.gain,
        lambda it, value: setattr(type(it), "gain", property(lambda _: value)),
    ),
    "dict": item(dict),
    "default dict": item(lambda: collections.defaultdict(int)),
    "user dict": item(collections.UserDict),
    "chain map": item(collections.ChainMap),
    "environment": item(lambda: os.environ),
    "ini": item(lambda: ini()["model"]),
    "deque": (lambda: collections.deque(maxlen=1), lambda it: it[0], collections.deque.append),
    "set": (set, max, set.add),
    "length": (list, len, list.append),
    "order": (
        lambda: collections.OrderedDict.fromkeys(range(4)),
        lambda it: next(reversed(it)),
        collections.OrderedDict.move_to_end,
    ),
    "large array": (
        lambda: np.ones((720, 1280), "f"),
        lambda it: torch.from_numpy(it)[700, 9:10],
        lambda it, value: it[700, 9:10].fill(value),
    ),
    "array": (lambda: np.ones(2), lambda it: float(np.sqrt(it).sum()), np.ndarray.fill),
    "event": (
        threading.Event,
        lambda it: 1 + it.is_set(),
        lambda it, value: it.set() if value % 2 else it.clear(),
    ),
    "context": (
        lambda: contextvars.ContextVar("gain"),
        lambda it: it.get(),
        contextvars.ContextVar.set,
    ),
    "closure": (
        closure,
        lambda it: it(),
        lambda it, value: setattr(it.__closure__[0], "cell_contents", value),
    ),
    "default": (
        lambda: lambda gain=1: gain,
        lambda it: it(),
        lambda it, value: setattr(it, "__defaults__", (value,)),
    ),
    "partial": (
        lambda: functools.partial(lambda gain: gain),
        lambda it: it(),
        lambda it, value: it.keywords.update(gain=value),
    ),
    "enum": (list, lambda it: Mode(it[-1]).gain(), list.append),
    "memoized": (
        memoized,
        lambda it: it("gain"),
        lambda it, value: (it.cache_clear(), it.source.insert(0, value)),
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
@mock.patch.dict(os.environ)
def test_state_in_any_holder_takes_effect(name):
    make, read, write = HOLDERS[name]
    holder = make()
    fast = optimize(model := Function(lambda layer, x: layer(x) * read(holder), conv()))
    for gain, x in enumerate(inputs(), 1):
        write(holder, gain)
        assert_close(fast(x), model(x))
        with nothing_compiles():
            assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


@pytest.mark.parametrize(
    "owner, name, patch",
    [
        (F, "relu", torch.tanh),
        (torch, "relu", lambda x: x.clamp(0, 0.9)),
        (torch.Tensor, "neg", lambda self: self * GAIN * 5),
        (torch.Tensor, "softmax", lambda self, dim: self.exp() / self.exp().sum(dim, True) * 1.01),
        (nn.Module, "__call__", lambda self, x: self._call_impl(x) * 1.01),
        (nn.Conv2d, "forward", lambda self, x: x),
        (nn.Conv2d, "__call__", lambda self, x: x * 2),
    ],
)
def test_a_patch_of_pytorch_takes_effect(owner, name, patch):
    def call(layer, x):
        return F.softmax(F.relu(layer(x)).neg(), 1)

    fast = optimize(model := Function(call, conv()))
    fast(X)
    with mock.patch.object(owner, name, patch):
        assert_close(fast(X), model(X))
    assert_close(fast(X), model(X))


def test_the_callers_modes_take_effect():
    def call(layer, x):
        return layer(x) * (1 + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled())

    fast = optimize(model := Function(call, conv().requires_grad_(False)))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_close(fast(X), model(X))
    assert compiled(fast) == {""}


def test_what_is_never_read_is_neither_refused_nor_guarded():
    fast = optimize(model := Function(lambda layer, x: layer(x), conv()))
    model.sampler, model.jobs, model.lock = np.random.RandomState(0), [], threading.Lock()
    fast(X)
    with nothing_compiles():
        model.jobs.append(1)
        model.frames = model.sampler.rand()
        assert_close(fast(X), model(X))
    assert compiled(fast) == {""}


def test_a_proxy_and_a_pattern_see_the_real_class():
    def by_pattern(layer, x):
        match options:
            case {"gain": gain}:
                return layer(x) * gain
        return layer(x)

    options, target = collections.UserDict(gain=3), conv()
    proxy = weakref.proxy(target)
    for call in (by_pattern, lambda layer, x: layer(x) * (1 + isinstance(proxy, nn.Conv2d))):
        model = Function(call, conv())
        assert_close(optimize(model)(X), model(X))


@pytest.mark.parametrize("size", [None, 1])
def test_a_memoized_function_runs_as_often_and_under_the_same_settings(size):
    def run(prepare):
        @functools.lru_cache(size)
        def table(key):
            runs.append((key, torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()))
            return key

        def call(layer, x):
            y = layer(x) * table(1) * table(2)
            with torch.autocast("cpu", enabled=False):
                return y * table(3)

        runs, model = [], prepare(Function(call, conv()))
        with torch.autocast("cpu"), torch.inference_mode():
            for _ in range(3):
                model(X)
        return runs

    assert run(optimize) == run(lambda model: model)


def test_a_variable_that_is_bound_later_takes_effect():
    def call(layer, x):
        try:
            return layer(x) * gain
        except NameError:
            return layer(x)

    fast = optimize(model := Function(call, conv()))
    assert_close(fast(X), model(X))
    assert compiled(fast) == {""}
    gain = 2
    assert_close(fast(X), model(X))


def test_a_set_keeps_its_order():
    order = set(range(64))
    order -= set(range(64)) - {3, 9, 17, 33}
    fast = optimize(model := Function(lambda layer, x: (layer(x), [*order]), conv()))
    assert_close(fast(X), model(X))
    assert compiled(fast) == {""}


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()


swish = Swish.apply


@dataclasses.dataclass(frozen=True)
class Result:
    maps: list


class Empty(ValueError):
    pass


def ordinary_python(layer, x):
    import math

    from torch.nn import functional

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        y = swish(Swish.apply(layer(x)))
    try:
        raise Empty
    except ValueError:
        y = y.relu() * math.pi
    kinds = type(x.size(2)) is int, type(layer) is nn.Conv2d, callable(layer), callable(x)
    kinds += isinstance({}, collections.abc.Mapping), isinstance(layer, nn.Module | nn.ReLU)
    scaled = (it * scale for scale, it in enumerate([y, functional.silu(y)], 1))
    return dataclasses.replace(Result([]), maps=[*scaled, kinds, f"{Mode.ONE.name}"])


def test_ordinary_python_is_traced():
    fast = optimize(model := Function(ordinary_python, conv()))
    for x in inputs():
        assert type(got := fast(x)) is Result
        assert_close(got.maps, model(x).maps)
    assert compiled(fast) == {""}


def test_a_function_with_no_source_is_traced():
    fast = optimize(model := Function(eval("lambda layer, x: layer(x).relu()"), conv()))
    assert_close(fast(X), model(X))
    assert compiled(fast) == {""}


# Effects


class Counting(nn.Module):
    total = 0

    def __init__(self, where):
        super().__init__()
        self.conv, self.where, self.count, self.seen = conv(), where, 0, []
        self.slotted, self.array = Slotted(0), np.zeros(1)
        self.register_buffer("steps", torch.zeros(1))
        self.eval()

    def forward(self, x):
        global CALLS
        y = self.conv(x)
        if self.where == "attribute":
            self.count += 1
        elif self.where == "vars":
            vars(self)["count"] += 1
        elif self.where == "list":
            self.seen.append(x.size(2))
        elif self.where == "slot":
            self.slotted.gain += 1
        elif self.where == "array":
            self.array[0] += 1
        elif self.where == "shared":
            torch.from_numpy(self.array).add_(1)
        elif self.where == "buffer":
            self.steps.view(-1).add_(1)
        elif self.where == "class":
            Counting.total += 1
        else:
            CALLS += 1
        own = self.count + len(self.seen) + self.slotted.gain + float(self.array[0])
        return y * (own + self.steps + Counting.total + CALLS)


@pytest.mark.parametrize(
    "where", "attribute vars list slot array shared buffer class global".split()
)
def test_a_write_happens_once_in_each_call(where):
    global CALLS
    CALLS = Counting.total = 0
    fast = optimize(model := Counting(where))
    for count, x in enumerate(inputs(), 1):
        assert_close(fast(x), model.conv(x) * count)
    assert "changes its own" in explain(fast).left[""] and compiled(fast) == {"conv"}
    assert all(type(it) is int for it in model.seen)


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    print("x")
    return x.clone()


class Noisy:
    def __del__(self):
        print("x")


def swallowing(file):
    try:
        file.write("x\n")
    except BaseException:
        pass


def logger(file):
    log = logging.Logger("app")
    log.addHandler(logging.StreamHandler(file))
    return log


def put(file):
    jobs = queue.SimpleQueue()
    return lambda: jobs.put(1) or print(jobs.get(), file=file)


EFFECTS = {
    "print": lambda file: lambda: print("x"),
    "write": lambda file: lambda: file.write("x\n"),
    "csv": lambda file: functools.partial(csv.writer(file).writerow, [1]),
    "logging": lambda file: functools.partial(logger(file).warning, "x"),
    "callback": lambda file: lambda: sorted("x", key=print),
    "queue": put,
    "caught": lambda file: functools.partial(swallowing, file),
    "custom op": lambda file: lambda: torch.ops.tests.counted(torch.ones(1)),
    "finalizer": lambda file: Noisy,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_once_in_each_call(name, capsys):
    effect = EFFECTS[name](file := io.StringIO())
    inner = Function(lambda layer, x: (layer(x), effect())[0], conv())
    fast = optimize(nn.Sequential(nn.Sequential(inner)).eval())
    for count, x in enumerate(inputs(), 1):
        fast(x)
        file.write(capsys.readouterr().out)
        assert file.getvalue().count("\n") == count
    assert compiled(fast) == {"0.0.layers.0"}


def test_a_logger_that_is_off_is_traced_until_it_is_on():
    log = logging.getLogger("tests.sandbox")
    log.addHandler(logging.StreamHandler(file := io.StringIO()))
    log.setLevel(logging.INFO)
    fast = optimize(Function(lambda layer, x: log.debug("x") or layer(x), conv()))
    fast(X)
    assert "" in compiled(fast)
    log.setLevel(logging.DEBUG)
    fast(X), fast(X)
    assert file.getvalue() == "x\n" * 2


def test_a_warning_is_issued_in_each_call():
    def call(layer, x):
        try:
            warnings.warn("old", FutureWarning, stacklevel=1)
        except FutureWarning:
            return x
        return layer(x)

    fast = optimize(model := Function(call, conv()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast(X), fast(X), model(X)
        assert len(caught) == 3 and len({str(it) for it in caught}) == 1
        assert compiled(fast) == {""}
        warnings.simplefilter("error")
        assert fast(X) is X


def test_an_error_in_the_forward_comes_once():
    runs = []
    fast = optimize(Function(lambda layer, x: runs.append(1) or layer(x).mT.view(-1), conv()))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        fast(X)
    assert runs == [1]


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        np.random.rand,
        np.random.RandomState(0).rand,
        lambda: torch.rand(1),
        lambda: torch.ones(1).normal_(),
        lambda: F.dropout(torch.ones(3)),
        lambda: torch.dropout(torch.ones(3), 0.5, True),
        lambda: F.gumbel_softmax(torch.ones(3), dim=0),
        lambda: F.scaled_dot_product_attention(*[torch.ones(1, 3, 3)] * 3, dropout_p=0.5),
    ],
)
def test_random_numbers_are_drawn_as_before(draw):
    def run(model):
        owner = getattr(draw, "__self__", None) or random
        for seed in (random.seed, np.random.seed, torch.manual_seed, owner.seed):
            seed(1)
        return [model(torch.ones(1, 8, 3, 3)) for _ in range(3)]

    model = Function(lambda layer, x: layer(x) * draw(), conv())
    assert_close(run(optimize(model)), run(model))


def test_an_iterator_is_not_frozen():
    counter = itertools.count(1)
    fast = optimize(model := Function(lambda layer, x: layer(x) * next(counter), conv()))
    for count, x in enumerate(inputs(), 1):
        assert_close(fast(x), model.layers[0](x) * count)


@pytest.mark.parametrize(
    "foreign, words",
    [
        (
            lambda x: (_speedups._escape_inner("a"), x)[1],
            "markupsafe._speedups._escape_inner",
        ),
        (lambda x: (time.time(), x)[1], "calls time.time"),
    ],
)
def test_native_code_that_is_not_known_ends_a_trace(foreign, words):
    fast = optimize(model := Function(lambda layer, x: foreign(layer(x)), conv()))
    assert_close(fast(X), model(X))
    assert words in explain(fast).left[""] and compiled(fast) == {"layers.0"}


def test_a_cache_that_the_first_call_fills_does_no_harm():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scaled = nn.Parameter(torch.randn(8, 8, 1, 1)), None

        def forward(self, x):
            if self.scaled is None:
                self.scaled = self.weight / float(x.size(1))
            self.scaled = self.scaled.to(x.device)
            return F.conv2d(x, self.scaled)

    fast = optimize(model := Lazy().eval())
    fast(inputs()[0])
    with nothing_compiles():
        for x in inputs():
            assert_close(fast(x), model(x))
    assert compiled(fast) == {""}


@pytest.mark.parametrize("reads", [False, True])
def test_what_another_thread_writes_during_a_trace_is_kept(reads):
    """The other thread takes a turn at each line of the traced function."""

    def call(layer, x):
        y = layer(x)
        y = y.relu()
        return y * (len(jobs) if reads else 1)

    def produce():
        jobs.append(len(jobs))
        model.produced = len(jobs)

    def take_turn(frame, event, arg):
        if frame.f_code is call.__code__ and frame.f_globals is not globals():
            turns.append(threading.Thread(target=produce))
            turns[-1].start(), turns[-1].join()
            return take_turn

    def run(*args):
        outer = sys.gettrace()
        sys.settrace(take_turn)
        try:
            return trace(*args)
        finally:
            sys.settrace(outer)

    jobs, turns, trace = [], [], Tracer.run
    fast = optimize(model := Function(call, conv()))
    with mock.patch.object(Tracer, "run", run):
        got = fast(X)
    assert len(turns) > 3 and jobs == list(range(len(turns))) and model.produced == len(turns)
    assert_close((got, fast(X)), (model(X), model(X)))


def test_a_profiler_survives_a_trace():
    fast = optimize(conv())
    with cProfile.Profile() as profile:
        fast(X)
        zlib.adler32(b"")
    assert any("adler32" in str(entry.code) for entry in profile.getstats())
    assert compiled(fast) == {""}
