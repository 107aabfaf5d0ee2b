"""Arithmetic, activations, conversions and quantisers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from ..capture.nncf import QUANTISER, steps_of
from .builder import Builder, Dim, Extent, Operand, Unsupported, promoted, require
from .table import axis_of, rule

Number = Operand | Dim | float


def apply(b: Builder, op: str, *operands: Number) -> Operand:
    """Converts the operands to the result's type first, as PyTorch does."""
    return _finish(b, op, *(b.number(it, b.result) for it in operands))


def _finish(b: Builder, op: str, *operands: Operand) -> Operand:
    require(b.result != torch.bool, "it computes on bools")
    b.broadcast(*operands)
    return b.op(op, *operands, dtype=b.result)


def _wide(b: Builder, op: str, *operands: Number) -> Operand:
    """A step inside one of PyTorch's ops, which rounds to 16 bits only at its end."""
    converted = [it if isinstance(it, Operand) else b.number(it) for it in operands]
    return b.op(op, *converted, dtype=torch.float32)


def _unary(names: str, lower: Callable[[Builder, Operand], Operand]) -> None:
    rule(names)(lambda b, input, inplace=False: lower(b, input))


_PLAIN = "abs ceil cos erf exp floor log log2 mish neg relu round sigmoid silu sin sqrt tanh"
for _op in _PLAIN.split():
    _unary(_op, lambda b, x, op=_op: apply(b, op, x))  # type: ignore[misc]
_unary("rsqrt", lambda b, x: _finish(b, "div", b.number(1), _wide(b, "sqrt", b.cast(x, b.result))))
_unary("reciprocal", lambda b, x: apply(b, "div", 1, x))
_unary("square", lambda b, x: apply(b, "mul", x, x))
_unary("relu6", lambda b, x: apply(b, "clip", x, 0, 6))
_unary("hardswish", lambda b, x: apply(b, "hard_swish", x))
_unary("hardsigmoid", lambda b, x: _finish(b, "hard_sigmoid", x, *map(b.number, (1 / 6, 0.5))))


@rule("F.gelu")
def gelu(b: Builder, input: Operand, approximate: str = "none") -> Operand:
    return apply(b, "gelu_tanh" if approximate == "tanh" else "gelu", input)


@rule("F.elu")
def elu(b: Builder, input: Operand, alpha: float = 1.0, inplace: bool = False) -> Operand:
    return _finish(b, "elu", input, b.number(alpha))


@rule("F.softplus")
def softplus(b: Builder, input: Operand, beta: float = 1, threshold: float = 20) -> Operand:
    require(threshold <= 80, "PyTorch's exponential may overflow below its threshold")
    scaled = _wide(b, "mul", input, beta)
    smooth = _wide(b, "div", _wide(b, "softplus", scaled), beta)
    return _finish(b, "where", b.op("less", b.number(threshold), scaled), input, smooth)


def _term(b: Builder, x: Number, scales: bool) -> Operand:
    """Beside 16-bit floats, a GPU keeps a scalar from the host in fp32. The CPU does so only for
    one that `scales`: a second factor or a divisor."""
    scalar = not isinstance(x, Operand) or x.rank == 0 and (b.on_cpu or _is_on_host(x))
    wide = scalar and b.result.is_floating_point and (scales or not b.on_cpu)
    return b.number(x, torch.float32 if wide else b.result)


def _is_on_host(x: Operand) -> bool:
    return x.constant is not None and x.constant.is_cpu


@rule("add __add__ __radd__ __iadd__", op="add")
@rule("sub subtract __sub__ __isub__", op="sub")
def add(b: Builder, input: Number, other: Number, *, alpha: Dim | float = 1, op: str) -> Operand:
    x, y = _term(b, input, False), _term(b, other, False)
    if alpha != 1:
        wide = torch.float32 if b.result.is_floating_point else torch.int64
        y = b.op("mul", y, _term(b, alpha, False), dtype=wide)
    return _finish(b, op, x, y)


rule("rsub __rsub__")(
    lambda b, input, other, *, alpha=1: add(b, other, input, alpha=alpha, op="sub")
)


@rule("mul multiply __mul__ __rmul__ __imul__", op="mul")
@rule("div divide true_divide __truediv__ __itruediv__ __idiv__", op="div")
def mul(
    b: Builder, input: Number, other: Number, *, rounding_mode: None = None, op: str
) -> Operand:
    require(rounding_mode is None, "it rounds its quotient")
    return _finish(b, op, _term(b, input, False), _term(b, other, True))


@rule("__rdiv__ __rtruediv__")
def reflected_div(b: Builder, input: Operand, other: Number) -> Operand:
    """PyTorch multiplies by the reciprocal, which has a type and a rounding of its own."""
    x = b.cast(input, promoted(input, 1.0))
    return mul(b, b.op("div", b.number(1), x, dtype=x.dtype), other, op="mul")


rule("maximum")(lambda b, input, other: apply(b, "max", input, other))
rule("minimum")(lambda b, input, other: apply(b, "min", input, other))


@rule("eq __eq__", op="equal")
@rule("lt __lt__", op="less")
@rule("le __le__", op="less_equal")
@rule("gt __gt__", op="less", swapped=True)
@rule("ge __ge__", op="less_equal", swapped=True)
def compare(
    b: Builder, input: Operand, other: Number, *, op: str, swapped: bool = False
) -> Operand:
    x, y = (b.number(it, promoted(input, other)) for it in (input, other))
    b.broadcast(x, y)
    return b.op(op, y, x) if swapped else b.op(op, x, y)


@rule("__and__", op="min")
@rule("__or__", op="max")
def logical(b: Builder, input: Operand, other: Operand, *, op: str) -> Operand:
    require(input.dtype == other.dtype == torch.bool, "it computes on bits")
    b.broadcast(input, other)
    return b.op(op, input, other)


@rule("torch.where")
def where(b: Builder, condition: Operand, input: Number, other: Number) -> Operand:
    x, y = (b.number(it, b.result) for it in (input, other))
    b.broadcast(condition, x, y)
    return b.op("where", condition, x, y, dtype=b.result)


@rule("masked_fill")
def masked_fill(b: Builder, input: Operand, mask: Operand, value: float) -> Operand:
    require(input.dtype.is_floating_point and isinstance(value, int | float), "it checks its value")
    return where(b, mask, value, input)


@rule("detfuse.torch.capture.selections.put_rows")
def put_rows(b: Builder, base: Operand, mask: Operand, rows: Operand) -> Operand:
    for other in (base, rows):
        b.equate(other.shape[0], mask.shape[0], in_list=True)
    return where(b, b.reshape(mask, [*mask.shape, 1, 1, 1]), rows, base)


@rule("clamp clip clamp_min")
def clamp(
    b: Builder, input: Operand, min: Number | None = None, max: Number | None = None
) -> Operand:
    require(min == min and max == max, "a bound is NaN")
    if min is not None and max is not None:
        return apply(b, "clip", input, min, max)
    return apply(b, "max", input, min) if min is not None else apply(b, "min", input, max)  # type: ignore[arg-type]


rule("clamp_max")(lambda b, input, max: clamp(b, input, max=max))


@rule("hardtanh")
def hardtanh(
    b: Builder, input: Operand, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Operand:
    require(min_val <= max_val, "its bounds are out of order")
    return clamp(b, input, min_val, max_val)


def _leak(b: Builder, x: Operand, slope: Operand) -> Operand:
    """PyTorch multiplies a zero too, which shows unless the slope is positive and finite."""
    known = slope.constant
    if known is not None and bool((known.isfinite() & ~known.signbit()).all()):
        return _finish(b, "prelu", x, slope)
    return where(b, b.op("less", b.number(0), x), x, _finish(b, "mul", x, slope))


@rule("leaky_relu")
def leaky_relu(
    b: Builder, input: Operand, negative_slope: float = 0.01, inplace: bool = False
) -> Operand:
    return _leak(b, input, b.number(negative_slope))


def _along(b: Builder, vector: Operand, x: Operand, axis: int) -> Operand:
    """One value, or one for each index of that axis."""
    b.fix(*vector.shape)
    if b.example(math.prod(vector.shape)) != 1:
        b.same(vector.shape, [x.shape[axis]])
    shaped = b.reshape(vector, vector.shape + [1] * (x.rank - axis - 1))
    return dataclasses.replace(shaped, constant=vector.constant)


@rule("prelu")
def prelu(b: Builder, input: Operand, weight: Operand) -> Operand:
    return _leak(b, b.cast(input, b.result), _along(b, weight, input, 1))


@rule("pow __pow__")
def power(b: Builder, input: Operand, exponent: float) -> Operand:
    require(exponent in (0.5, 2), "its exponent is not 2 or a half")
    # There it is C's pow, which differs from the root at minus infinity and minus zero.
    require(exponent == 2 or b.result != torch.float16 or not b.on_cpu, "it is a power of fp16")
    return apply(b, "mul", input, input) if exponent == 2 else apply(b, "sqrt", input)


@rule("to type type_as float half bfloat16 long int clone contiguous detach cpu cuda")
def convert(b: Builder, input: Operand, *rest: Any, **named: Any) -> Operand:
    require(b.result != torch.bool or input.dtype == torch.bool, "it converts to bool")
    return b.cast(input, b.result)


@rule("F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout")
def dropout(
    b: Builder, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Operand:
    require(not training or p == 0, "it is training")
    return input


@rule("fake_quantize_per_tensor_affine")
def fake_quantize(
    b: Builder, input: Operand, scale: Number, zero_point: Number, quant_min: int, quant_max: int
) -> Operand:
    """PyTorch multiplies by the scale's inverse, which breaks ties its own way. It takes NaN for
    the least step."""
    require(Extent not in map(type, (zero_point, quant_min, quant_max)), "its range varies")
    scale, zero = b.number(scale), b.number(zero_point)
    b.fix(*scale.shape, *zero.shape)
    scaled = _wide(b, "mul", input, _wide(b, "div", 1, scale))
    return _on_steps(b, scaled, scale, zero, quant_min, quant_max)


def _on_steps(
    b: Builder, scaled: Operand, scale: Operand, zero: Operand, least: int, most: int
) -> Operand:
    """In the form that the compiler takes for 8-bit integers, which hold no NaN."""
    scaled = _wide(b, "where", b.op("equal", scaled, scaled), scaled, -math.inf)
    steps = b.op("quantize", scaled, b.number(1), zero, b.number(least), b.number(most))
    return b.op("dequantize", steps, scale, zero, dtype=b.result)


@rule(QUANTISER)
def quantize_range(b: Builder, x: Operand, low: Operand, extent: Operand, levels: int) -> Operand:
    """A guard has shown that `x` holds no NaN."""
    require(x.dtype == torch.float32, "it rounds each of its steps to 16 bits")
    if low.constant is None or extent.constant is None:
        raise Unsupported("its range varies")
    density, zero = steps_of(low.constant, extent.constant, levels)
    require((density > 0).all() and density.isfinite().all(), "its range is empty")
    b.broadcast(x, low)
    scaled = _wide(
        b, "mul", _wide(b, "sub", x, low) if low.constant.any() else x, b.constant(density)
    )
    scaled = _wide(b, "sub", scaled, b.constant(zero)) if zero.any() else scaled
    return _on_steps(b, scaled, b.constant(1 / density), b.constant(zero + 0), 0, levels - 1)


@rule("fake_quantize_per_channel_affine")
def fake_quantize_channels(
    b: Builder,
    input: Operand,
    scale: Operand,
    zero_point: Operand,
    axis: int,
    quant_min: int,
    quant_max: int,
) -> Operand:
    require(not zero_point.dtype.is_floating_point, "its zero points are not whole")
    require(zero_point.constant is not None, "PyTorch checks its zero points in each call")
    axis = axis_of(input, axis)
    b.fix(input.shape[axis])
    scale, zero_point = (_along(b, it, input, axis) for it in (scale, zero_point))
    return fake_quantize(b, input, scale, zero_point, quant_min, quant_max)
