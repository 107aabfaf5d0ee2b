"""Ops that rename, pad or repeat elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._native import greater, lesser
from ..capture.nodes import usually_fixed
from .builder import Builder, Dim, Extent, Operand, require, symbols_of
from .table import axis_of, rule


def _listed(sizes: Sequence[Any], named: dict[str, Any]) -> list[Dim]:
    """From `f(1, 2)`, `f((1, 2))` or `f(size=(1, 2))`."""
    sizes = [*sizes, *named.values()]
    dims = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
    require(all(type(it) in (int, Extent) for it in dims), "its sizes are not numbers")
    return dims


@rule("view reshape")
def reshape(b: Builder, input: Operand, *sizes: Any, **named: Any) -> Operand:
    shape = _listed(sizes, named)
    rest = math.prod([it for it in shape if it != -1])
    if -1 in shape:
        b.at_least(1, rest)
    if b.of_lists and input.rank == 2 and shape[1:2] == [-1]:
        if b.example(shape[0]) == b.example(input.shape[0]):
            b.same(shape[:1], input.shape[:1])
            shape[1] = input.shape[1] // math.prod(shape[2:])
    return b.reshape(input, [math.prod(input.shape) // rest if it == -1 else it for it in shape])


rule("view_as reshape_as")(lambda b, input, other: b.reshape(input, other.shape))


@rule("flatten")
def flatten(b: Builder, input: Operand, start_dim: int = 0, end_dim: int = -1) -> Operand:
    first, end, shape = axis_of(input, start_dim), axis_of(input, end_dim) + 1, input.shape
    return b.reshape(input, [*shape[:first], math.prod(shape[first:end]), *shape[end:]])


@rule("unsqueeze")
def unsqueeze(b: Builder, input: Operand, dim: int) -> Operand:
    axis = axis_of(input, dim, 1)
    return b.reshape(input, [*input.shape[:axis], 1, *input.shape[axis:]])


@rule("squeeze")
def squeeze(b: Builder, input: Operand, dim: int | Sequence[int] | None = None) -> Operand:
    dims = range(input.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis_of(input, it) for it in dims}
    require(all(isinstance(input.shape[i], int) for i in axes), "its result's rank may vary")
    return b.reshape(input, [it for i, it in enumerate(input.shape) if i not in axes or it != 1])


@rule("permute")
def permute(b: Builder, input: Operand, *dims: Any, **named: Any) -> Operand:
    return b.op("transpose", input, perm=[axis_of(input, it) for it in _listed(dims, named)])  # type: ignore[arg-type]


@rule("transpose")
def transpose(b: Builder, input: Operand, dim0: int, dim1: int) -> Operand:
    order = list(range(input.rank))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(b, input, order)


rule("t")(lambda b, input: transpose(b, input, 0, -1))


@rule("unflatten")
def unflatten(b: Builder, input: Operand, dim: int, sizes: Sequence[Dim]) -> Operand:
    axis, rest = axis_of(input, dim), math.prod([it for it in sizes if it != -1])
    b.at_least(1, rest)
    split = [input.shape[axis] // rest if it == -1 else it for it in sizes]
    b.same([math.prod(split)], [input.shape[axis]])
    return b.reshape(input, [*input.shape[:axis], *split, *input.shape[axis + 1 :]])


@rule("expand")
def expand(b: Builder, input: Operand, *sizes: Any, **named: Any) -> Operand:
    shape = _listed(sizes, named)
    y = b.op("expand", input, shape=[1 if it == -1 else it for it in shape])
    # The IR would also broadcast the sizes to the operand.
    b.same([got if it == -1 else it for it, got in zip(shape, y.shape, strict=True)], y.shape)
    return y


rule("expand_as")(lambda b, input, other: expand(b, input, other.shape))


@rule("cat concat concatenate")
def cat(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    first, axis = tensors[0], axis_of(tensors[0], dim)
    require(all(it.rank == first.rank for it in tensors), "it joins tensors of two ranks")
    for other in tensors[1:]:
        for i in set(range(first.rank)) - {axis}:
            b.equate(first.shape[i], other.shape[i], in_list=first.rank <= 2)
    return b.op("concat", *(b.cast(it, b.result) for it in tensors), axis=axis)


@rule("stack")
def stack(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    return cat(b, [unsqueeze(b, it, dim) for it in tensors], dim)


def _extent(b: Builder, input: Operand, dim: int) -> int:
    """One that must be fixed, since the number of results follows from it."""
    extent, usually = input.shape[dim], axis_of(input, dim) in usually_fixed(input.rank)
    require(usually or isinstance(extent, int), "the extent that it divides may vary")
    require(b.example(extent) > 0, "it divides nothing")
    b.fix(extent)
    return b.example(extent)


@rule("split split_with_sizes")
def split(b: Builder, tensor: Operand, sizes: int | Sequence[Dim], dim: int = 0) -> list[Operand]:
    if not isinstance(sizes, Sequence):
        extent = _extent(b, tensor, dim)
        sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)]
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    axis = axis_of(tensor, dim)
    b.at_least(0, *sizes)
    b.same([sum(sizes)], [tensor.shape[axis]])
    return [b.slice(tensor, axis, *piece) for piece in zip(starts, sizes, strict=True)]


@rule("chunk")
def chunk(b: Builder, input: Operand, chunks: int, dim: int = 0) -> list[Operand]:
    return split(b, input, -(-_extent(b, input, dim) // chunks), dim)


@rule("unbind")
def unbind(b: Builder, input: Operand, dim: int = 0) -> list[Operand]:
    return [squeeze(b, piece, dim) for piece in split(b, input, 1, dim)]


def _bound(b: Builder, index: Dim | None, extent: Dim, default: Dim) -> Dim:
    """A slice's end, counted from the start. One that is a size may have either sign."""
    if index is None:
        return default
    require(type(index) in (int, Extent), "it slices at a tensor")
    if isinstance(index, int):
        return greater(extent + index, 0) if index < 0 else lesser(index, extent) if index else 0
    negative = lesser(greater(0 - index, 0), 1)
    return lesser(greater(index + negative * extent, 0), extent)


@rule("Tensor.__getitem__")
def getitem(b: Builder, x: Operand, index: Any) -> Operand:
    if isinstance(index, Operand) and index.rank == 1 and index.dtype == torch.int64:
        # A plan that checks indices must be waited for, as one that counts already is.
        if b.of_lists and symbols_of(*index.shape) & b.counts:
            rows = b.reshape(index, index.shape + [1] * (x.rank - 1))
            return b.op("gather", x, rows, axis=0)
    items = list(index) if isinstance(index, tuple) else [index]
    basic = all(it is None or it is ... or type(it) in (int, slice) for it in items)
    require(basic, "it indexes with a tensor or a list")
    spare = [slice(None)] * (x.rank - sum(type(it) in (int, slice) for it in items))
    at = items.index(...) if ... in items else len(items)
    axis, shape = 0, list[Dim]()
    for item in (*items[:at], *spare, *items[at + 1 :]):
        if item is None:
            shape.append(1)
            continue
        extent = x.shape[axis]
        if isinstance(item, int):
            b.at_least(item + 1 if item >= 0 else -item, extent)
            x = b.slice(x, axis, item if item >= 0 else extent + item, 1)
        else:
            if item != slice(None):
                start, step = _bound(b, item.start, extent, 0), item.step or 1
                span = greater(_bound(b, item.stop, extent, extent) - start, 0)
                x = b.slice(x, axis, start, (span + step - 1) // step, step)
            shape.append(x.shape[axis])
        axis += 1
    return b.reshape(x, shape)


@rule("select")
def select(b: Builder, input: Operand, dim: int, index: int) -> Operand:
    return getitem(b, input, (*[slice(None)] * axis_of(input, dim), index))


@rule("narrow")
def narrow(b: Builder, input: Operand, dim: int, start: Dim, length: Dim) -> Operand:
    require(not isinstance(start, Operand), "it slices at a tensor")
    b.at_least(0, start, length, input.shape[dim] - start - length)
    return b.slice(input, axis_of(input, dim), start, length)


@rule("F.pad")
def pad(
    b: Builder, input: Operand, pad: Sequence[Dim], mode: str = "constant", value: float | None = 0
) -> Operand:
    modes = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}
    amounts = _listed([pad], {})
    require(input.dtype.is_floating_point, "it pads integers")
    for extent, *ends in zip(input.shape[::-1], amounts[::2], amounts[1::2], strict=False):
        if mode != "constant":
            b.at_least(0, *ends)
        elif any(lesser(it, 0) != 0 for it in ends):  # PyTorch cuts both ends before it pads.
            b.at_least(0, extent + lesser(ends[0], 0) + lesser(ends[1], 0))
        if mode in ("reflect", "circular"):
            b.at_least(greater(*ends) + int(mode == "reflect"), extent)
    if mode != "constant":
        b.at_least(1, *input.shape[-1 - len(amounts) // 2 :])
    amounts += [0] * (2 * input.rank - len(amounts))
    before, after, fill = amounts[-2::-2], amounts[::-2], 0 if value is None else value
    return b.op("pad", input, before=before, after=after, mode=modes[mode], value=fill)


@rule("pixel_shuffle")
def pixel_shuffle(b: Builder, input: Operand, upscale_factor: int) -> Operand:
    (n, c, h, w), r = input.shape, upscale_factor
    b.same([c // r**2 * r**2], [c])
    cells = permute(b, b.reshape(input, [n, c // r**2, r, r, h, w]), 0, 1, 4, 2, 5, 3)
    return b.reshape(cells, [n, c // r**2, h * r, w * r])


@rule("full")
def full(b: Builder, size: Sequence[Dim], fill_value: Any, **options: Any) -> Operand:
    asked = {name for name, value in options.items() if value not in (None, False, torch.strided)}
    require(asked <= {"dtype", "device", "memory_format"}, "it makes no plain new tensor")
    require(not isinstance(fill_value, Operand), "PyTorch checks its value in each call")
    value = b.number(fill_value, b.result)
    return b.op("expand", value, shape=_listed([size], {}))


@rule("zeros", value=0)
@rule("ones", value=1)
def fill(b: Builder, *sizes: Any, size: Any = None, value: int, **options: Any) -> Operand:
    return full(b, _listed(sizes or [size], {}), value, **options)


for _name, _value in {"zeros": 0, "ones": 1}.items():
    rule(f"new_{_name}", value=_value)(lambda b, input, *sizes, **rest: fill(b, *sizes, **rest))
    rule(f"{_name}_like", value=_value)(lambda b, input, **rest: fill(b, input.shape, **rest))
rule("new_full")(lambda b, input, *args, **options: full(b, *args, **options))
rule("full_like")(lambda b, input, *args, **options: full(b, input.shape, *args, **options))
