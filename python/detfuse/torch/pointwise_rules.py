"""Arithmetic, activations, conversions and quantisers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .builder import Builder, Dim, Operand, require
from .rule_table import axis_of, rule

Number = Operand | Dim | float


def apply(b: Builder, op: str, *operands: Number) -> Operand:
    """Computes in the type that PyTorch gave the result."""
    require(b.result != torch.bool, "it computes on bools")
    converted = [b.number(operand, b.result.is_floating_point) for operand in operands]
    b.broadcast(*converted)
    return b.op(op, *converted, dtype=b.result)


def _unary(names: str, lower: Callable[[Builder, Operand], Operand]) -> None:
    rule(names)(lambda b, input, inplace=False: lower(b, input))


for _op in "abs ceil exp floor log neg relu round sigmoid sqrt tanh".split():
    _unary(_op, lambda b, x, op=_op: apply(b, op, x))  # type: ignore[misc]
_unary("log2", lambda b, x: apply(b, "div", apply(b, "log", x), math.log(2)))
_unary("rsqrt", lambda b, x: apply(b, "div", 1, apply(b, "sqrt", x)))
_unary("reciprocal", lambda b, x: apply(b, "div", 1, x))
_unary("square", lambda b, x: apply(b, "mul", x, x))
_unary("relu6", lambda b, x: apply(b, "clip", x, 0, 6))
_unary("silu", lambda b, x: apply(b, "mul", x, apply(b, "sigmoid", x)))
_unary("hardswish", lambda b, x: apply(b, "hard_swish", x))
_unary("hardsigmoid", lambda b, x: apply(b, "hard_sigmoid", x, 1 / 6, 0.5))


@rule("mish")
def mish(b: Builder, input: Operand, inplace: bool = False) -> Operand:
    """tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2), which keeps a small e's digits."""
    result, b.result = b.result, torch.float32
    e = apply(b, "exp", apply(b, "min", input, 20))
    n = apply(b, "mul", e, apply(b, "add", e, 2))
    return b.cast(apply(b, "mul", input, apply(b, "div", n, apply(b, "add", n, 2))), result)


# Abramowitz and Stegun's 7.1.26: erfc(z) is exp(-z^2) times this polynomial, to 1.5e-7.
ERFC_SLOPE = 0.3275911
ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


@rule("F.gelu")
def gelu(b: Builder, input: Operand, approximate: str = "none") -> Operand:
    result, b.result = b.result, torch.float32
    square = apply(b, "mul", input, input)
    if approximate == "tanh":
        slope = apply(b, "add", apply(b, "mul", square, 0.044715), 1)
        argument = apply(b, "mul", apply(b, "mul", input, math.sqrt(8 / math.pi)), slope)
        return b.cast(apply(b, "mul", input, apply(b, "sigmoid", argument)), result)
    magnitude = apply(b, "abs", input)
    step = apply(b, "mul", magnitude, ERFC_SLOPE / math.sqrt(2))
    t = apply(b, "div", 1, apply(b, "add", step, 1))
    tail = apply(b, "mul", t, ERFC_TERMS[0] / 2)
    for term in ERFC_TERMS[1:]:
        tail = apply(b, "mul", apply(b, "add", tail, term / 2), t)
    tail = apply(b, "mul", tail, apply(b, "exp", apply(b, "mul", square, -0.5)))
    return b.cast(
        apply(b, "sub", apply(b, "relu", input), apply(b, "mul", magnitude, tail)), result
    )


def _binary(op: str, reflected: bool = False) -> Callable[..., Operand]:
    def lower(
        b: Builder, input: Number, other: Number, *, alpha: float = 1, rounding_mode: None = None
    ) -> Operand:
        require(rounding_mode is None, "it rounds its quotient")
        require(b.result.is_floating_point or op != "div", "it divides integers")
        other = other if alpha == 1 else apply(b, "mul", other, alpha)
        return apply(b, op, *((other, input) if reflected else (input, other)))

    return lower


rule("add __add__ __radd__ __iadd__")(_binary("add"))
rule("sub subtract __sub__ __isub__")(_binary("sub"))
rule("rsub __rsub__")(_binary("sub", True))
rule("mul multiply __mul__ __rmul__ __imul__")(_binary("mul"))
rule("div divide true_divide __truediv__ __itruediv__ __idiv__")(_binary("div"))
rule("__rdiv__ __rtruediv__")(_binary("div", True))
rule("maximum")(_binary("max"))
rule("minimum")(_binary("min"))


def _comparison(op: str, swapped: bool) -> Callable[..., Operand]:
    def lower(b: Builder, input: Operand, other: Number) -> Operand:
        floating = input.dtype.is_floating_point
        if isinstance(other, Operand):
            require(other.dtype == input.dtype, "it compares two types")
        else:
            require(floating or not isinstance(other, float), "it compares two types")
        x, y = input, b.number(other, floating)
        y = b.cast(y, x.dtype) if floating else y
        b.broadcast(x, y)
        return b.op(op, *((y, x) if swapped else (x, y)))

    return lower


for _name, _op in {"eq": "equal", "lt": "less", "le": "less_equal"}.items():
    rule(f"{_name} __{_name}__")(_comparison(_op, False))
for _name, _op in {"gt": "less", "ge": "less_equal"}.items():
    rule(f"{_name} __{_name}__")(_comparison(_op, True))


@rule("torch.where")
def where(b: Builder, condition: Operand, input: Number, other: Number) -> Operand:
    x, y = (b.number(it, b.result.is_floating_point) for it in (input, other))
    b.broadcast(condition, x, y)
    return b.op("where", condition, x, y, dtype=b.result)


@rule("detfuse.torch.selections.put_rows")
def put_rows(b: Builder, base: Operand, mask: Operand, rows: Operand) -> Operand:
    for other in (base, rows):
        b.equate(other.shape[0], mask.shape[0], in_list=True)
    return where(b, b.reshape(mask, [*mask.shape, 1, 1, 1]), rows, base)


@rule("clamp clip")
def clamp(
    b: Builder, input: Operand, min: Number | None = None, max: Number | None = None
) -> Operand:
    if min is not None and max is not None:
        return apply(b, "clip", input, min, max)
    return apply(b, "max", input, min) if min is not None else apply(b, "min", input, max)  # type: ignore[arg-type]


rule("clamp_min")(lambda b, input, min: clamp(b, input, min=min))
rule("clamp_max")(lambda b, input, max: clamp(b, input, max=max))


@rule("hardtanh")
def hardtanh(
    b: Builder, input: Operand, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Operand:
    return clamp(b, input, min_val, max_val)


@rule("leaky_relu")
def leaky_relu(
    b: Builder, input: Operand, negative_slope: float = 0.01, inplace: bool = False
) -> Operand:
    return apply(b, "prelu", input, negative_slope)


def _along(b: Builder, vector: Operand, x: Operand, axis: int) -> Operand:
    return b.reshape(vector, vector.shape + [1] * (x.rank - axis - 1))


@rule("prelu")
def prelu(b: Builder, input: Operand, weight: Operand) -> Operand:
    return apply(b, "prelu", input, _along(b, weight, input, 1))


@rule("pow __pow__")
def power(b: Builder, input: Operand, exponent: float) -> Operand:
    require(exponent in (0.5, 2), "its exponent is not 2 or a half")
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
    """PyTorch multiplies by the scale's inverse, which breaks ties its own way."""
    scale, zero = b.number(scale), b.number(zero_point)
    inverse = b.op("div", b.number(1), b.cast(scale, torch.float32))
    scaled = b.op("mul", input, inverse, dtype=torch.float32)
    steps = b.op("quantize", scaled, b.number(1), zero, b.number(quant_min), b.number(quant_max))
    return b.op("dequantize", steps, scale, zero, dtype=b.result)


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
    axis = axis_of(input, axis)
    b.fix(input.shape[axis])
    scale, zero_point = (_along(b, it, input, axis) for it in (scale, zero_point))
    return fake_quantize(b, input, scale, zero_point, quant_min, quant_max)
