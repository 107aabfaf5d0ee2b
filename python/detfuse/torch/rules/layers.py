"""Convs, pools, norms and resizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .builder import Builder, Dim, Operand, is_quotient, require
from .table import axis_of, pair, rule

Ints = int | Sequence[int]


def _window(stride: Ints, padding: Ints | str, dilation: Ints) -> dict[str, Any]:
    window: dict[str, Any] = {"strides": pair(stride), "dilations": pair(dilation)}
    if padding == "same":
        return window | {"padding": "same_upper"}
    return window | {"pads": pair(0 if isinstance(padding, str) else padding) * 2}


def product(
    b: Builder, op: str, operands: Sequence[Operand], bias: Operand | None, **attributes: Any
) -> Operand:
    """A conv or a matrix product, as exact as PyTorch's. cuDNN has no deformable conv.

    Under autocast the result's type is the one that PyTorch multiplies in.
    """
    by_cudnn = op in ("conv", "conv_transpose")
    tf32 = b.numerics.tf32_convs if by_cudnn else b.numerics.tf32_products
    factors = [b.cast(it, b.result) for it in operands[:2]]
    y = b.op(op, *factors, *operands[2:], tf32=tf32 and b.result == torch.float32, **attributes)
    return b.op("bias_add", y, bias) if bias else y


@rule("conv2d", heavy=True)
def conv2d(
    b: Builder,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Operand:
    b.fix(input.shape[1], *weight.shape)
    b.at_least(1, *input.shape[1:])
    window = _window(stride, padding, dilation)
    return product(b, "conv", [input, weight], bias, groups=groups, **window)


@rule("conv_transpose2d", heavy=True)
def conv_transpose2d(
    b: Builder,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Operand:
    b.fix(input.shape[1], *weight.shape)
    b.at_least(1, *input.shape[1:])
    channels, filters, *taps = weight.shape
    grouped = b.reshape(weight, [groups, channels // groups, filters, *taps])
    swapped = b.op("transpose", grouped, perm=[0, 2, 1, 3, 4])
    weight = b.reshape(swapped, [filters * groups, channels // groups, *taps])
    window = _window(stride, padding, dilation) | {"output_padding": pair(output_padding)}
    return product(b, "conv_transpose", [input, weight], bias, groups=groups, **window)


@rule("detfuse.deform_conv2d", heavy=True)
def deform_conv2d(
    b: Builder,
    input: Operand,
    weight: Operand,
    offset: Operand,
    mask: Operand | None,
    bias: Operand | None,
    window: Sequence[int],
    groups: int,
    offset_groups: int,
) -> Operand:
    b.fix(input.shape[1], *weight.shape)
    extra = [offset, mask] if mask else [offset]
    for operand in extra:
        b.fix(operand.shape[1])
        b.equate(operand.shape[0], input.shape[0])
    attributes = _window(window[:2], window[2:4], window[4:])
    attributes |= {"groups": groups, "offset_groups": offset_groups}
    return product(b, "deform_conv", [input, weight, *extra], bias, **attributes)


@rule("torchvision.deform_conv2d", heavy=True)
def torchvision_deform_conv2d(b: Builder, *args: Any) -> Operand:
    input, weight, offset, mask, bias, *window, groups, offset_groups, masked = args
    b.fix(groups, offset_groups)
    b.at_least(1, *input.shape[1:])
    counts = b.example(groups), b.example(offset_groups)
    return deform_conv2d(b, input, weight, offset, mask if masked else None, bias, window, *counts)


@rule("F.linear", heavy=True)
def linear(b: Builder, input: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    require(weight.constant is not None and weight.rank == 2, "its weight is not a fixed matrix")
    if not is_quotient(input.shape[-1]):
        b.fix(input.shape[-1])
    b.same(input.shape[-1:], weight.shape[1:])
    rows = b.reshape(input, [math.prod(input.shape[:-1]), weight.shape[1]])
    y = product(b, "matmul", [rows, b.op("transpose", weight, perm=[1, 0])], bias)
    return b.reshape(y, [*input.shape[:-1], weight.shape[0]])


@rule("max_pool2d")
def max_pool2d(
    b: Builder,
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operand:
    b.at_least(1, *input.shape[1:])
    window = _window(stride or kernel_size, padding, dilation)
    return b.op("max_pool", input, kernel=pair(kernel_size), ceil=bool(ceil_mode), **window)


@rule("avg_pool2d")
def avg_pool2d(
    b: Builder,
    input: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operand:
    require(divisor_override is None, "it has a divisor of its own")
    b.at_least(1, *input.shape[1:])
    window = _window(stride or kernel_size, padding, 1) | {"count_pads": bool(count_include_pad)}
    return b.op("avg_pool", input, kernel=pair(kernel_size), ceil=bool(ceil_mode), **window)


@rule("mean", mode="mean")
@rule("sum", mode="sum")
@rule("amax", mode="max")
@rule("amin", mode="min")
def reduce(
    b: Builder,
    input: Operand,
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: None = None,
    *,
    mode: str,
) -> Operand:
    require(dtype is None, "it converts its operand")
    dims = [dim] if isinstance(dim, int) else dim or range(input.rank)
    axes = sorted(axis_of(input, it) for it in dims)
    if mode in ("max", "min"):
        b.at_least(1, *(input.shape[it] for it in axes))
    y = b.op("reduce", input, axes=axes, mode=mode)
    return y if keepdim else b.reshape(y, [it for i, it in enumerate(y.shape) if i not in axes])


@rule("F.adaptive_avg_pool2d", mode="mean")
@rule("F.adaptive_max_pool2d", mode="max")
def adaptive_pool(
    b: Builder, input: Operand, output_size: Ints, return_indices: bool = False, *, mode: str
) -> Operand:
    size = pair(output_size)
    b.at_least(1, *input.shape[1:])
    if size == [1, 1]:
        return reduce(b, input, [-2, -1], True, mode=mode)
    sides = input.shape[2:]
    even = all(
        isinstance(it, int) and it % count == 0 for it, count in zip(sides, size, strict=True)
    )
    require(even, "its windows vary")
    kernel = [b.example(it) // count for it, count in zip(sides, size, strict=True)]
    return b.op("avg_pool" if mode == "mean" else "max_pool", input, kernel=kernel, strides=kernel)


@rule("softmax")
def softmax(
    b: Builder, input: Operand, dim: int, _stacklevel: int = 0, dtype: None = None
) -> Operand:
    require(dtype is None and type(_stacklevel) is int, "it converts its operand")
    return b.op("softmax", input, axes=[axis_of(input, dim)])


def _affine(b: Builder, operand: Operand | None, neutral: int, spare_axes: int = 0) -> Operand:
    """A norm's scale or bias."""
    if not operand:
        return b.number(neutral)
    b.fix(*operand.shape)
    return b.reshape(operand, operand.shape + [1] * spare_axes)


@rule("F.batch_norm")
def batch_norm(
    b: Builder,
    input: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operand:
    require(not training, "it uses the batch's statistics")
    b.fix(input.shape[1])
    ones = torch.ones(b.example(input.shape[1]), device="cpu", dtype=torch.float32)
    weight, bias = weight or b.constant(ones), bias or b.constant(ones * 0)
    return b.op("batch_norm", input, weight, bias, running_mean, running_var, b.number(eps))


@rule("F.group_norm")
def group_norm(
    b: Builder,
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Operand:
    b.fix(input.shape[1])
    if num_groups and b.example(input.shape[1]) == num_groups:  # PyTorch refuses a lone value.
        b.at_least(2, math.prod([input.shape[0], *input.shape[2:]]))
    affine = _affine(b, weight, 1, input.rank - 2), _affine(b, bias, 0, input.rank - 2)
    return b.op("affine_group_norm", input, *affine, groups=num_groups, epsilon=eps)


@rule("F.instance_norm")
def instance_norm(
    b: Builder,
    input: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operand:
    require(use_input_stats and not (running_mean or running_var), "it has running statistics")
    b.at_least(1, *input.shape[:2])
    b.at_least(2, math.prod(input.shape[2:]))
    return group_norm(b, input, 0, weight, bias, eps)


@rule("F.layer_norm")
def layer_norm(
    b: Builder,
    input: Operand,
    normalized_shape: Sequence[Dim],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Operand:
    axes = list(range(input.rank - len(normalized_shape), input.rank))
    b.fix(*input.shape[axes[0] :])
    b.same(normalized_shape, input.shape[axes[0] :])
    affine = _affine(b, weight, 1), _affine(b, bias, 0)
    return b.op("layer_norm", input, *affine, axes=axes, epsilon=eps, dtype=b.result)


@rule("F.normalize")
def normalize(
    b: Builder, input: Operand, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Operand:
    require(p == 2 and out is None, "its norm is not the Euclidean one")
    squares = b.op("mul", input, input, dtype=torch.float32)
    norm = b.op("sqrt", reduce(b, squares, dim, True, mode="sum"), dtype=b.result)
    return b.op("div", input, b.op("max", norm, b.number(eps, b.result)))


@rule("F.interpolate")
def interpolate(
    b: Builder,
    input: Operand,
    size: Dim | Sequence[Dim] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Operand:
    require(mode in ("nearest", "bilinear") and not antialias, f"it resizes by {mode!r}")
    require(input.rank == 4 and input.dtype.is_floating_point, "its operand is no map of floats")
    scales: list[float] = []
    if scale_factor is None:
        sides: list[Any] = list(size) if isinstance(size, Sequence) else [size, size]
    else:
        scales = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        # With others, PyTorch's own kernels round in different ways.
        require(all(isinstance(it, int | float) and it > 0 for it in scales), "its scale varies")
        ratios = [float(scale).as_integer_ratio() for scale in scales]
        require(
            all(1 in ratio and max(ratio) <= 1024 for ratio in ratios), "its scale is not whole"
        )
        sides = [it * up // down for it, (up, down) in zip(input.shape[2:], ratios, strict=True)]
    b.at_least(1, *input.shape[1:], *sides)
    if mode == "nearest":
        how = {"mode": "floor", "coordinates": "pytorch_asymmetric"}
    else:
        how = {"mode": "linear", "coordinates": "align_corners" if align_corners else "half_pixel"}
    scales = [1, 1, *scales] if scales and not recompute_scale_factor else []
    return b.op("resize", input, shape=[*input.shape[:2], *sides], scales=scales, **how)  # type: ignore[arg-type]
