"""Models that keep what they have worked out from sizes."""

import copy
import functools
import threading
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch_harness import assert_close, conv, nothing_compiles

from detfuse.torch import explain, optimize

SHAPES = [(2, 6, 7), (2, 6, 7), (2, 9, 7), (2, 9, 4), (1, 9, 4), (2, 6, 7), (2, 6, 7)]


def image(batch=2, height=6, width=7):
    return torch.randn(batch, 8, height, width)


def grid(height, width):
    return (torch.arange(height)[:, None] * 100 + torch.arange(width)).float() / 100


class Cached(nn.Module):
    """As ultralytics' head."""

    shape, anchors = None, torch.empty(0)

    def __init__(self):
        super().__init__()
        self.first, self.second = conv(stride=2), conv()
        self.eval()

    def forward(self, x):
        y = self.first(x)
        return self.second(y + self.lookup(y))

    def lookup(self, y):
        if self.shape != y.shape:
            self.anchors, self.shape = grid(*y.shape[2:]).type_as(y), y.shape
        return self.anchors


class EachSide(Cached):
    height = width = -1

    def lookup(self, y):
        height, width = y.shape[2:]
        if height != self.height or width != self.width:
            self.height, self.width, self.anchors = height, width, grid(height, width)
        return self.anchors


class ByFloats(Cached):
    def lookup(self, y):
        if self.shape != (key := (y.shape[2] / 4, 0.5, y.shape[3])):
            self.shape, self.anchors = key, grid(*y.shape[2:])
        return self.anchors


class InList(Cached):
    """As YOLOv5's head: the key is the tensor's own shape."""

    def __init__(self):
        super().__init__()
        self.grids = [torch.empty(0), torch.empty(0)]

    def lookup(self, y):
        for i, scale in enumerate((1, 2)):
            if self.grids[i].shape != y.shape[2:]:
                self.grids[i] = grid(*y.shape[2:]) * y.new_full([1], scale)
        return self.grids[0] * self.grids[1]


class InDict(Cached):
    def __init__(self):
        super().__init__()
        self.grids = {}

    def lookup(self, y):
        key = (*y.shape[2:], y.dtype)
        if key not in self.grids:
            self.grids[key] = grid(*key[:2])
        return self.grids[key]


class InBuffer(Cached):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None, persistent=False)

    def lookup(self, y):
        if self.table is None or self.table.shape != y.shape[2:]:
            self.table = grid(*y.shape[2:])
        return self.table


class ByCount(Cached):
    """Its tests read functions of what it holds, and one of them never matches."""

    def lookup(self, y):
        if self.anchors.numel() == 0 or self.anchors.numel() - 1 != y.shape[3]:
            self.anchors = torch.arange(y.shape[3] + 1.0)
        return self.anchors[1:]


class InEachBlock(Cached):
    """Both caches hold the very same sizes."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.eval()

    def lookup(self, y):
        sides = y.shape[2:]
        return self.blocks[0](sides) * self.blocks[1](sides)


class Block(nn.Module):
    sides = None

    def forward(self, sides):
        if self.sides != sides:
            self.sides, self.mask = sides, grid(*sides)
        return self.mask


class Always(Cached):
    def lookup(self, y):
        self.anchors, self.shape = grid(*y.shape[2:]), y.shape
        return self.anchors


class TwoDepths(Cached):
    """The second key follows from an op that PyTorch runs, on what the first cache gave."""

    late_shape = None

    def forward(self, x):
        y = super().forward(x).cumsum(2)
        if self.late_shape != y.shape:
            self.late_shape, self.late = y.shape, grid(*y.shape[2:])
        return y * self.late


remembered_grid = functools.cache(grid)


class Memoized(Cached):
    def lookup(self, y):
        return remembered_grid(*y.shape[2:])


def state(model):
    mine = {key: it for key, it in vars(model).items() if key[0] != "_" and key != "training"}
    return str(sorted(mine.items())), str(model._buffers)


@pytest.mark.parametrize("filled", [None, SHAPES[0], (1, 3, 3)])
@pytest.mark.parametrize(
    "kind",
    [
        *(Cached, EachSide, ByFloats, ByCount, InList, InDict, InBuffer, InEachBlock),
        *(Always, TwoDepths, Memoized),
    ],
)
def test_a_cache_splits_nothing_and_a_new_size_compiles_nothing(kind, filled):
    model = kind()
    model.first.stride = (1, 1) if kind in (Cached, InDict) else (2, 2)
    if filled:
        model(image(*filled))
    fast, plain = optimize(model), copy.deepcopy(model)
    assert_close(fast(x := image(*SHAPES[0])), plain(x))
    with nothing_compiles():
        for shape in SHAPES:
            assert_close(fast(x := image(*shape)), plain(x))
            assert state(model) == state(plain)
            if shape[0] == 1:  # The original may fill it too.
                assert_close(model(x := image(3, 5, 5)), plain(x))
    assert list(explain(fast).compiled) == [""] and not explain(fast).left


@pytest.mark.parametrize("edit", ["add", "replace", "clear"])
def test_an_edit_of_the_cache_takes_effect(edit):
    fast, x = optimize(model := Cached()), image()
    plain = copy.deepcopy(model)
    fast(x), plain(x)
    for it in (model, plain):
        if edit == "add":
            it.anchors += 1
        elif edit == "replace":
            it.anchors = torch.ones(4)
        else:
            it.shape, it.anchors = None, None
    for shape in SHAPES:
        assert_close(fast(x := image(*shape)), plain(x))
    assert not explain(fast).left


@pytest.mark.filterwarnings("error:detfuse")
def test_a_cache_stays_stale_when_the_weight_behind_it_changes():
    class Positions(Cached):
        def lookup(self, y):
            if self.shape != y.shape:
                self.shape, self.anchors = y.shape, self.first.bias[0] * grid(*y.shape[2:]) * 100
            return self.anchors

    fast = optimize(model := Positions())
    plain = copy.deepcopy(model)
    for shape in SHAPES[:3]:
        assert_close(fast(x := image(*shape)), plain(x))
        model.first.bias.add_(1), plain.first.bias.add_(1)
    assert not explain(fast).left


def test_a_hit_gives_the_tensor_that_is_there():
    fast = optimize(model := Cached())
    fast(image())
    anchors = model.anchors
    fast(image())
    assert model.anchors is anchors


class TooShortAKey(Cached):
    def lookup(self, y):
        if self.shape != y.shape[3]:
            self.shape, self.anchors = y.shape[3], grid(*y.shape[2:]).sum(0)
        return self.anchors


class CountsMisses(Cached):
    misses = 0

    def lookup(self, y):
        self.misses += self.shape != y.shape
        return super().lookup(y) * self.misses


class SumsSizes(Cached):
    total = 0

    def lookup(self, y):
        if self.shape != y.shape:
            self.total += y.shape[2]
        return super().lookup(y) + self.total


class OtherOnAMiss(Cached):
    def lookup(self, y):
        return super().lookup(y) if self.shape == y.shape else -super().lookup(y)


class OtherOnTheFirstMiss(Cached):
    def lookup(self, y):
        if self.shape is None:
            self.shape, self.anchors = y.shape, grid(*y.shape[2:])
        elif self.shape != y.shape:
            self.shape, self.anchors = y.shape, -grid(*y.shape[2:])
        return self.anchors


class OtherForEachSide(EachSide):
    def lookup(self, y):
        height, width = y.shape[2:]
        if height != self.height:
            self.height, self.width, self.anchors = height, width, grid(height, width)
        elif width != self.width:
            self.height, self.width, self.anchors = height, width, -grid(height, width)
        return self.anchors


class UsesTheLastSize(Cached):
    def lookup(self, y):
        last, self.shape = self.shape or y.shape, y.shape
        return torch.ones(1) * last[3]


class KeepsData(Cached):
    def lookup(self, y):
        if self.shape != y.shape:
            self.anchors, self.shape = y.clone(), y.shape
        return self.anchors


class WritesIntoIt(Cached):
    def lookup(self, y):
        return super().lookup(y).add_(1)


class Bounded(InDict):
    def lookup(self, y):
        if len(self.grids) > 1:
            self.grids.clear()
        return super().lookup(y)


class KeepsOne(InDict):
    def lookup(self, y):
        if (*y.shape[2:], y.dtype) not in self.grids:
            self.grids.clear()
        return super().lookup(y)


class BoundedByItsKeys(InDict):
    def lookup(self, y):
        for key in [*self.grids][:-1]:
            del self.grids[key]
        return super().lookup(y)


class LeastRecent(InDict):
    def __init__(self):
        super().__init__()
        self.grids = OrderedDict()

    def lookup(self, y):
        found = super().lookup(y)
        self.grids.move_to_end((*y.shape[2:], y.dtype))
        return found


class BothMustDiffer(EachSide):
    def lookup(self, y):
        height, width = y.shape[2:]
        if height != self.height and width != self.width:
            self.height, self.width, self.anchors = height, width, grid(height, width).sum()
        return self.anchors


class OneSlotForTwoLevels(Cached):
    def lookup(self, y):
        total = 0
        for level, it in enumerate([y, y[:, :, :3]]):
            if self.shape != it.shape:
                self.shape, self.anchors = it.shape, grid(*it.shape[2:]).sum() + level
            total = total + self.anchors
        return total


class BesideATable(InDict):
    def __init__(self):
        super().__init__()
        self.factors = {5: 3.0}

    def lookup(self, y):
        return super().lookup(y) * self.factors.get(y.shape[2], 1.0)


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        *(TooShortAKey, CountsMisses, SumsSizes, OtherOnAMiss, OtherOnTheFirstMiss),
        *(OtherForEachSide, UsesTheLastSize, KeepsData, WritesIntoIt, Bounded, KeepsOne),
        *(BesideATable, BoundedByItsKeys, LeastRecent, BothMustDiffer, OneSlotForTwoLevels),
    ],
)
def test_state_that_is_more_than_a_cache_behaves_as_in_eager_code(kind, filled):
    model = kind()
    if filled:
        model(image())
    fast, plain = optimize(model), copy.deepcopy(model)
    for shape in SHAPES:
        assert_close(fast(x := image(*shape)), plain(x))
        assert kind is KeepsData or state(model) == state(plain)
    assert explain(fast).share == 1


class ByArea(Cached):
    def lookup(self, y):
        if self.anchors.shape[0] - 1 != y.shape[2] * y.shape[3]:
            self.anchors = torch.cat([torch.ones(1), grid(*y.shape[2:]).flatten()])
        return self.anchors[1:].view(y.shape[2:])


class BySum(EachSide):
    def lookup(self, y):
        if self.height + self.width != sum(y.shape[2:]):
            self.height, self.width = y.shape[2:]
        return torch.ones(1) * self.height


class ByHalf(EachSide):
    def lookup(self, y):
        if self.height // 2 != y.shape[2] // 2:
            self.height = y.shape[2]
        return torch.ones(1) * self.height


class ByADifference(EachSide):
    def lookup(self, y):
        if self.height - y.shape[2] != 0:
            self.height, self.width = y.shape[2:]
        return torch.ones(1) * self.width


class BothTestsFirst(EachSide):
    def lookup(self, y):
        height, width = y.shape[2:]
        taller, wider = self.height != height, self.width != width
        if taller:
            self.height, self.rows = height, torch.ones(1) * width
        if wider:
            self.width, self.columns = width, torch.ones(1) * height
        return self.rows - 2 * self.columns


class HoldsAnotherKey(EachSide):
    def lookup(self, y):
        height, width = y.shape[2:]
        if self.height != height:
            self.height = height
        if self.width != width:
            self.width, self.shape = width, height
        return torch.ones(1) * self.shape


class OneKeyTwice(EachSide):
    def lookup(self, y):
        if self.height != y.shape[2]:
            self.anchors = torch.ones(1) * y.shape[3]
        if self.height != y.shape[2]:
            self.height = y.shape[2]
        return self.anchors


@pytest.mark.parametrize(
    "kind", [ByArea, BySum, ByHalf, ByADifference, BothTestsFirst, HoldsAnotherKey, OneKeyTwice]
)
@pytest.mark.filterwarnings("error:detfuse")
def test_a_key_that_tells_too_few_sizes_apart_gives_the_stale_hits_of_eager_code(kind):
    fast = optimize(model := kind())
    plain = copy.deepcopy(model)
    for sides in [(8, 12), (8, 12), (12, 8), (14, 8), (14, 6), (8, 6), (8, 12), (10, 12), (12, 10)]:
        assert_close(fast(x := image(2, *sides)), plain(x))
        assert state(model) == state(plain)


def test_a_call_that_fails_stores_nothing():
    fast = optimize(model := Cached())
    fast(image())
    shape = model.shape
    with pytest.raises(RuntimeError):
        fast(torch.randn(2, 5, 9, 9))
    assert model.shape == shape


def test_threads_at_other_sizes_get_their_own_anchors():
    fast, wrong = optimize(model := InDict()), []
    plain = copy.deepcopy(model)
    fast(image())

    def work(side):
        with torch.no_grad():
            wanted = plain(x := image(1, side, side))
            wrong.extend(side for _ in range(20) if not torch.allclose(fast(x), wanted, atol=1e-4))

    threads = [threading.Thread(target=work, args=(side,)) for side in range(3, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_size_in_an_old_constructor_is_a_plain_number():
    class Measured(nn.Conv2d):
        def forward(self, x):
            return super().forward(x), torch.Tensor([x.shape]), torch.LongTensor([x.shape[2]])

    fast = optimize(model := Measured(8, 8, 3).eval())
    for shape in SHAPES[1:4]:
        assert_close(fast(x := image(*shape)), model(x))
    assert not explain(fast).left
