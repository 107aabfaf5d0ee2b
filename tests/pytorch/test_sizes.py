"""A trace is lowered once, and what its rules assume of sizes reaches every part and every call."""

import operator
import random
from unittest import mock

import pytest
import torch.nn.functional as F
from torch_harness import Function, assert_close, compiled, conv, inputs, nothing_compiles

import detfuse
from detfuse._native import Extent, greater, lesser, parse_type
from detfuse.torch import explain, optimize
from detfuse.torch.program import Part
from detfuse.torch.rules.table import RULES

STEPS = [(it, it) for it in (operator.add, operator.sub, operator.mul)]
STEPS += [(lesser, min), (greater, max), (operator.floordiv, operator.floordiv)]


def value_of(dim, sizes):
    return dim if type(dim) is int else dim.evaluate(sizes)


@pytest.mark.parametrize("seed", range(4))
def test_extents_compute_as_pythons_integers_do(seed):
    draw = random.Random(seed)
    for _ in range(100):
        sizes = {name: draw.randrange(1, 50) for name in "hw"}
        known = [(Extent(name), it) for name, it in sizes.items()] + [(3, 3), (-2, -2)]
        for _ in range(5):
            (a, x), (b, y), (symbolic, plain) = *draw.choices(known, k=2), draw.choice(STEPS)
            if plain is not operator.floordiv or y > 0:
                known.append((symbolic(a, b), plain(x, y)))
        for dim, value in known:
            assert value_of(dim, sizes) == value
            assert type(dim) is int or dim.substitute(sizes) == value
            assert parse_type(f"f32[{dim}]") == ("f32", [dim], False)


def test_an_extent_refuses_what_is_no_size():
    h, w = Extent("h"), Extent("w")
    assert (h + 1) * w // w - h == 1 and len({h + w, w + h}) == 1 and h != "h"
    assert (h * w // (w + 1)).divides_by_symbol and not greater(h // 2, w).divides_by_symbol
    for words, attempt in {
        "whole number": lambda: h * 0.5,
        "not a whole number": lambda: h + 2**70,
        "positive": lambda: h // 0,
        "depends on a size": lambda: bool(h),
    }.items():
        with pytest.raises(detfuse.InvalidError, match=words):
            attempt()


def around_pytorch(finish):
    """`finish` gets a map that a strided conv made, and one that PyTorch made from that."""

    def call(first, second, x):
        y = first(x)
        return finish(second(y.cumsum(3)), y, x)

    return Function(call, conv(stride=2), conv())


FINISHES = {
    "residual": lambda z, y, x: z + y,
    "flatten": lambda z, y, x: (z + y).flatten(1) * 2,
    "tokens": lambda z, y, x: z.view(y.size(0), 8, y.size(2) * y.size(3)).transpose(1, 2) * 2,
    "resize to the input": lambda z, y, x: F.interpolate(z, x.shape[2:]),
    "cut by a size": lambda z, y, x: F.pad(z, [0, y.size(3) - x.size(3) + 4]),
    "size as a factor": lambda z, y, x: z * (y.size(2) - 4) + x.size(3) % 3,
    "a number past the largest extent": lambda z, y, x: z * (x.size(2) * 2**33),
}


@pytest.mark.parametrize("name", FINISHES)
def test_a_later_part_serves_every_size(name):
    fast = optimize(model := around_pytorch(FINISHES[name]))
    (x,) = inputs(6)
    assert_close(fast(x), model(x))
    with nothing_compiles():
        for x in inputs(9, 4, 13):
            assert_close(fast(x), model(x))
    assert len(explain(fast).compiled[""]) == 2
    assert str(explain(fast)).count("PyTorch runs") == 1


def test_each_op_is_lowered_once():
    rule = mock.Mock(side_effect=RULES["torch.conv2d"])
    fast = optimize(around_pytorch(FINISHES["residual"]))
    with mock.patch.dict(RULES, {"torch.conv2d": rule}):
        fast(*inputs(6))
    assert compiled(fast) == {""} and rule.call_count == 2


def test_a_later_op_fixes_an_extent_for_the_earlier_ones():
    fast = optimize(Function(lambda layer, x: layer(x.relu() * (x.size(1) % 5)), conv()))
    with mock.patch.object(Part, "run", autospec=True, side_effect=Part.run) as run:
        fast(*inputs(6))
    assert [port.shape[1] for port in run.call_args.args[0].model.inputs] == [8]


def test_a_call_that_breaks_an_assumption_is_traced_again():
    def call(first, second, x, rows):
        y = first(x)
        return second(y.cumsum(3)[:, :, :rows].atan()) + y

    fast = optimize(model := Function(call, conv(stride=2), conv()))
    (x,) = inputs(6)
    for rows in (3, 1, 3):
        assert_close(fast(x, rows), model(x, rows))
    assert len(explain(fast).compiled[""]) == 4


def test_a_copy_of_a_map_that_passes_between_parts_has_eagers_strides():
    def call(first, second, x):
        y = first(x)
        return y.clone(), second(y * y.mean([2, 3], True).atan())

    fast = optimize(model := Function(call, conv(), conv()))
    (x,) = inputs(6)
    assert_close(fast(x), model(x))
    assert fast(x)[0].is_contiguous() and len(explain(fast).compiled[""]) == 2
