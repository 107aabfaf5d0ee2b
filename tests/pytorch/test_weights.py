"""Every write to a weight takes effect in the next call."""

import copy
import ctypes
import io
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch_harness import (
    Function,
    X,
    assert_close,
    compiled,
    conv,
    network,
    nothing_compiles,
    placed,
)

from detfuse.torch import optimize
from detfuse.torch.capture import weights


def step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()


WRITES = {
    "in place": lambda it: it[5, 3, 1, 1].add_(5),
    "data": lambda it: it.data[5, 3, 1, 1].add_(5),
    "new data": lambda it: setattr(it, "data", it.data + 1),
    "another view": lambda it: setattr(it, "data", it.data.transpose(2, 3)),
    "two swapped": lambda it: it.data[:2].copy_(it.data[:2].flip(0)),
    "storage": lambda it: it.untyped_storage().fill_(0),
    "dlpack": lambda it: torch.from_dlpack(it.detach())[5, 3].fill_(1),
    "foreach": lambda it: torch._foreach_mul_([it.data], 2),
    "fused optimizer": step,
    "inference mode": torch.inference_mode()(lambda it: it[2].zero_()),
    "swapped": lambda it: torch.utils.swap_tensors(it, nn.Parameter(it * 2)),
    "resized": lambda it: it.data.resize_(1000).fill_(0.1),
}


@pytest.fixture(params=[True, False], ids=["marks", "hashes"])
def with_and_without_marks(request, monkeypatch):
    if not request.param:
        monkeypatch.delattr(torch, "_lazy_clone")
    weights._sole_holder.cache_clear()
    yield
    weights._sole_holder.cache_clear()


@pytest.mark.parametrize("name", WRITES)
def test_a_write_takes_effect(name, with_and_without_marks):
    model, x = placed(network()), placed(X)
    first, second = optimize(model), optimize(model)
    before = first(x), second(x)
    WRITES[name](model[1][0].weight)
    assert not torch.allclose(model(x), before[0])
    assert_close((first(x), second(x)), (model(x), model(x)))
    assert compiled(first) == {""}


def by_pointer(weight):
    return np.ctypeslib.as_array((ctypes.c_float * weight.numel()).from_address(weight.data_ptr()))


EXPORTS = {
    "numpy": lambda it: it.detach().numpy(),
    "dlpack": lambda it: torch.from_dlpack(it.detach()),
    "capsule": lambda it: torch.from_dlpack(torch.utils.dlpack.to_dlpack(it)).detach(),
    "view": lambda it: it.data[:],
    "pointer": by_pointer,
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("early", [False, True])
def test_a_write_through_an_earlier_export_takes_effect(name, early):
    fast = optimize(model := conv())
    if not early or name == "pointer":  # One that is older than the first call leaves no sign.
        fast(X)
    export = EXPORTS[name](model.weight)
    for index in (7, 100):
        fast(X), fast(X)
        export.reshape(-1)[index] = 9
        assert_close(fast(X), model(X))


@pytest.mark.parametrize("home", ["numpy", "file", "shared", "inference mode"])
def test_a_weight_in_any_memory(home, tmp_path):
    with torch.inference_mode(home == "inference mode"), torch.no_grad():
        model = conv()
        if home == "numpy":
            model.weight = nn.Parameter(torch.from_numpy(model.weight.numpy().copy()))
        elif home == "file":
            torch.save(model.state_dict(), tmp_path / "weights.pt")
            model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        elif home == "shared":
            model.share_memory()
        fast = optimize(model)
        for index in (1, 2):
            fast(X)
            model.weight.data[index, 3, 1, 1] = 9
            assert_close(fast(X), model(X))
    assert compiled(fast) == {""}


@pytest.mark.parametrize("assign", [False, True])
def test_unchanged_weights_are_neither_hashed_nor_compiled_again(assign):
    fast = optimize(model := network())
    fast(X)
    fast.load_state_dict(network().state_dict(), assign=assign)
    assert_close(fast(X), model(X))
    with nothing_compiles():
        with mock.patch.object(weights, "digest", side_effect=weights.digest) as digest:
            model(X), copy.deepcopy(model), model.state_dict(), fast(X)
        assert digest.call_count == 0
        torch.save(model, io.BytesIO())
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        assert_close(fast(X), model(X))


@pytest.mark.parametrize("other", [nn.LSTM(7, 7), parametrizations.weight_norm(nn.Linear(7, 7))])
def test_eager_code_takes_no_mark_off(other):
    """Two threads that did so at once would corrupt the storage."""
    model = Function(lambda layer, other, x: other(layer(x)[0]), conv(), other)
    optimize(model)(X)
    marked = [it for it in model.parameters() if weights._is_marked(it)]
    model(X)
    assert marked and all(map(weights._is_marked, marked))


def test_weights_that_are_replaced_are_freed():
    fast = optimize(conv())
    fast(X)
    storage = weakref.ref(fast.weight.untyped_storage())
    fast.half()
    assert storage() is None


def test_a_write_by_another_thread_during_a_trace_takes_effect():
    fast, add = optimize(model := conv()), weights.Weights.add

    def add_and_write(self, tensor):
        copied = add(self, tensor)
        thread = threading.Thread(target=tensor.data.add_, args=(1,))
        thread.start(), thread.join()
        return copied

    with mock.patch.object(weights.Weights, "add", add_and_write):
        got = fast(X)
    assert_close((got, fast(X)), (model(X), model(X)))


@pytest.mark.parametrize("size", [4096, 4099])
def test_the_hash_for_gpus_sees_each_bit_and_each_swap(size, monkeypatch):
    monkeypatch.setattr(weights, "GPU_WORDS", 256)
    data = placed(torch.randint(256, [size], dtype=torch.uint8))
    versions = [data, data.roll(4), data.flip(0)]
    for bit in range(0, size * 8, 97):
        versions.append(data.clone())
        versions[-1][bit // 8] ^= 1 << bit % 8
    hashes = {tuple(map(int, weights._weighted_sums(it))) for it in [*versions, data.clone()]}
    weights._coefficients.cache_clear()
    assert len(hashes) == len(versions)
