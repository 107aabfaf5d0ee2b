"""Calls and edits in a random order, against a copy of the model that was never optimized.

DETFUSE_TEST_SEQUENCES=1000 runs that many seeds, and not just a few.
"""

import collections
import copy
import ctypes
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import assert_close

from detfuse.torch import explain, optimize

SEEDS = int(os.environ.get("DETFUSE_TEST_SEQUENCES", 8))
STEPS = 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.act, self.residual, self.log = nn.ReLU(), False, None

    def forward(self, x):
        if self.log is not None:
            self.log.append(x.size(2))
        y = self.act(self.norm(self.conv(x)))
        return x + y if self.residual else y

    def fused(self, x):
        return self.act(self.conv(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Conv2d(4, 3, 1)
        self.options, self.mask = collections.UserDict(gain=1.0), np.ones(3, "f")
        self.branches, self.seen = False, []

    def forward(self, x):
        y = self.blocks(x)
        if self.branches and y.max() > -1e9:
            y = y.flip(3)
        scores = self.head(y) * self.options["gain"] * torch.from_numpy(self.mask).view(3, 1, 1)
        return {"scores": scores, "pooled": F.max_pool2d(y, 2)}

    def features(self, x):
        return self.blocks(x)


class Hook:
    """It counts its calls. A class, so that copies and pickles take it along."""

    def __init__(self, seen):
        self.seen = seen

    def __call__(self, module, args, *result):
        self.seen.append(len(result))
        return result[0] + 0.25 if result and torch.is_tensor(result[0]) else None


class Side:
    """What one side of the comparison holds. `model` takes the edits."""

    def __init__(self, called, original):
        self.called, self.original, self.model = called, original, called
        self.exports, self.hooks = [], []


def weight(side, rng):
    return rng.choice([it for it in side.model.parameters()])


def block(side, rng):
    return rng.choice(list(side.model.blocks))


def write_in_place(side, rng):
    weight(side, rng).view(-1)[rng.randrange(3)] += 0.5


def write_data(side, rng):
    weight(side, rng).data.view(-1)[rng.randrange(3)] -= 0.5


def write_in_inference_mode(side, rng):
    with torch.inference_mode():
        write_data(side, rng)


def export(side, rng):
    way = rng.choice([torch.Tensor.numpy, torch.from_dlpack, lambda it: it[:]])
    side.exports.append(way(weight(side, rng).detach()).reshape(-1))


def write_export(side, rng):
    if not side.exports:
        export(side, rng)
    rng.choice(side.exports)[rng.randrange(3)] += 0.5


def drop_exports(side, rng):
    side.exports.clear()


def write_pointer(side, rng):
    ctypes.c_float.from_address(weight(side, rng).data_ptr()).value = rng.random()


def new_data(side, rng):
    it = weight(side, rng)
    it.data = it.data * 0.5


def new_parameter(side, rng):
    side.model.head.bias = nn.Parameter(torch.randn(3)) if rng.random() < 0.7 else None


def load(side, rng):
    state = {
        name: it + 0.1 if it.is_floating_point() else it.clone()
        for name, it in side.model.state_dict().items()
    }
    side.model.load_state_dict(state, assign=rng.random() < 0.5)


def step(side, rng):
    it = weight(side, rng)
    it.grad = torch.ones_like(it)
    torch.optim.Adam([it], 0.1, fused=rng.random() < 0.7).step()


def set_attribute(side, rng):
    it, value = block(side, rng), rng.random() < 0.5
    owner, name = rng.choice([(it, "residual"), (side.model, "branches")])
    setattr(owner, name, value)


def set_option(side, rng):
    side.model.options["gain"] = rng.choice([1.0, -2.0])


def write_mask(side, rng):
    side.model.mask[rng.randrange(3)] = rng.randrange(3)


def toggle_log(side, rng):
    it = block(side, rng)
    it.log = side.model.seen if it.log is None else None


def replace_module(side, rng):
    it = block(side, rng)
    owner, name, make = rng.choice(
        [
            (side.model, "head", lambda: nn.Conv2d(4, 3, 1)),
            (it, "act", nn.SiLU),
            (side.model.blocks, "0", Block),
        ]
    )
    setattr(owner, name, make().eval())


def fuse(side, rng):
    if hasattr(it := block(side, rng).eval(), "norm"):
        it.conv = nn.utils.fuse_conv_bn_eval(it.conv, it.norm)
        it.forward = it.fused
        del it.norm


def add_hook(side, rng):
    it = rng.choice(list(side.model.modules()))
    add = rng.choice([it.register_forward_hook, it.register_forward_pre_hook])
    side.hooks.append(add(Hook(side.model.seen)))


def remove_hooks(side, rng):
    while side.hooks:
        side.hooks.pop().remove()


def set_mode(side, rng):
    rng.choice([side.model, block(side, rng)]).train(rng.random() < 0.3)


def set_gradients(side, rng):
    side.model.requires_grad_(rng.random() < 0.5)


def duplicate(side, rng):
    """Later steps take the copy."""
    optimized, way = type(side.called) is not Net, rng.choice(["copy", "deepcopy", "pickle"])
    if way == "pickle":
        side.original = pickle.loads(pickle.dumps(side.called))
        side.called = optimize(side.original) if optimized else side.original
    else:
        side.called = side.original = getattr(copy, way)(side.called)


EDITS = [
    *(write_in_place, write_data, write_in_inference_mode, export, write_export, drop_exports),
    *(write_pointer, new_data, new_parameter, load, step, set_attribute, set_option, write_mask),
    *(toggle_log, replace_module, fuse, add_hook, remove_hooks, set_mode, set_gradients, duplicate),
]


def call(side, rng, pool):
    shape = rng.randint(1, 2), 4, rng.randint(3, 9), rng.randint(3, 9)
    layout = torch.channels_last if rng.random() < 0.2 else torch.contiguous_format
    x = torch.randn(shape).contiguous(memory_format=layout)
    mode = rng.choice([torch.no_grad] * 3 + [torch.inference_mode] * 3 + [torch.enable_grad])
    ways = [side.called] * 6 + [side.called.forward, side.called.features, side.original]
    run = mode()(rng.choice(ways))
    # In training mode, two calls at once would race for the norms' statistics.
    at_once = rng.random() < 0.2 and not any(it.training for it in side.model.modules())
    results = list(pool.map(run, [x, x * 2])) if at_once else [run(x)]
    tensors = torch.utils._pytree.tree_leaves(results)
    traits = [(type(it), it.stride(), it.requires_grad, it.is_inference()) for it in tensors]
    return [it.detach() for it in tensors], traits, sorted(side.model.seen)


@pytest.mark.filterwarnings("ignore:detfuse.*(training|gradients|hooks)")
@pytest.mark.filterwarnings("error:detfuse.*since")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_sequence_matches_a_model_that_was_never_optimized(seed):
    torch.manual_seed(seed)
    model, rng = Net().eval(), random.Random(seed)
    reference = copy.deepcopy(model)
    sides = Side(optimize(model), model), Side(reference, reference)
    with ThreadPoolExecutor(2) as pool:
        sides[0].called(torch.randn(1, 4, 5, 5))
        assert list(explain(sides[0].called).compiled) == [""]
        for _ in range(STEPS):
            edit = rng.choice(EDITS) if rng.random() < 0.55 else None
            own_seed, through_original, elsewhere = rng.getrandbits(32), *rng.choices([0, 1], k=2)
            print(edit.__name__ if edit else "call", through_original, elsewhere)
            results = []
            for side in sides:
                torch.manual_seed(own_seed)
                side.model = side.original if through_original else side.called
                if not edit:
                    results.append(call(side, random.Random(own_seed), pool))
                elif elsewhere:
                    pool.submit(torch.no_grad()(edit), side, random.Random(own_seed)).result()
                else:
                    edit(side, random.Random(own_seed))
            if results:
                (got, *traits), (wanted, *expected) = results
                assert_close(got, wanted, 1e-3)
                assert traits == expected
