"""ATen's own forms of layers."""

from collections.abc import Sequence
from typing import Any

from . import layers, pointwise, products, views
from .builder import Builder, Dim, Operand, require
from .table import alias, axis_of, rule

__all__ = ["products"]  # Its rules must be there for the aliases.

# These take their arguments as the functions of the same names do.
_ALIKE = """__and__ __or__ abs adaptive_avg_pool2d add addmm amax amin avg_pool2d baddbmm bmm cat
ceil chunk clamp clamp_max clamp_min clip clone contiguous conv2d conv_transpose2d cos detach div
dropout eq erf exp expand expand_as fake_quantize_per_channel_affine fake_quantize_per_tensor_affine
flatten floor full full_like ge gelu gt hardsigmoid hardswish hardtanh le leaky_relu linear log log2
lt masked_fill matmul max_pool2d maximum mean minimum mish mm mul narrow neg new_full new_ones
new_zeros ones ones_like pad permute pixel_shuffle pow prelu reciprocal relu relu6 reshape
reshape_as round rsqrt rsub scaled_dot_product_attention select sigmoid silu sin softplus split
split_with_sizes sqrt square squeeze stack sub sum t tanh to transpose type_as unbind unflatten
unsqueeze view view_as where zeros zeros_like"""
for _name in _ALIKE.split():
    alias(f"aten.{_name}", _name)

NO_END = 1 << 62  # A slice to the end has the largest integer.


@rule("aten._convolution aten.convolution", heavy=True)
def convolution(b: Builder, input: Operand, weight: Operand, bias: Any, *rest: Any) -> Operand:
    stride, padding, dilation, transposed, output_padding, groups = rest[:6]
    require(weight.rank == 4, "it is not 2-D")
    if transposed:
        window = stride, padding, output_padding, groups, dilation
        return layers.conv_transpose2d(b, input, weight, bias, *window)
    return layers.conv2d(b, input, weight, bias, stride, padding, dilation, groups)


@rule("aten.batch_norm torch.batch_norm")
def batch_norm(b: Builder, input: Operand, weight: Any, bias: Any, *rest: Any) -> Operand:
    mean, variance, training, momentum, eps, _ = rest
    return layers.batch_norm(b, input, mean, variance, weight, bias, training, momentum, eps)


@rule("aten.instance_norm torch.instance_norm")
def instance_norm(b: Builder, input: Operand, weight: Any, bias: Any, *rest: Any) -> Operand:
    mean, variance, own, momentum, eps, _ = rest
    return layers.instance_norm(b, input, mean, variance, weight, bias, own, momentum, eps)


# The last argument of each says whether cuDNN may run it.
rule("aten.group_norm torch.group_norm")(lambda b, *args: layers.group_norm(b, *args[:5]))
rule("aten.layer_norm torch.layer_norm")(lambda b, *args: layers.layer_norm(b, *args[:5]))
rule("aten.softmax")(lambda b, x, dim, dtype=None: layers.softmax(b, x, dim, dtype=dtype))
rule("aten.elu")(lambda b, x, alpha=1.0: pointwise.elu(b, x, alpha))
rule("aten.constant_pad_nd")(lambda b, x, pad, value=0: views.pad(b, x, pad, value=value))


@rule("aten.upsample_nearest2d", mode="nearest")
@rule("aten.upsample_bilinear2d", mode="bilinear")
def upsample(
    b: Builder, input: Operand, size: Sequence[Dim] | None, *rest: Any, mode: str
) -> Operand:
    aligned, *scales = rest if mode == "bilinear" else (None, *rest)
    require(size is None or not any(scales), "it has both a size and scales")
    return layers.interpolate(b, input, size, None if size else scales[0], mode, aligned)


@rule("aten.slice")
def cut(
    b: Builder, x: Operand, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Operand:
    end = None if type(end) is int and end >= NO_END else end
    whole = slice(None)
    part = whole if (start or None, end, step) == (None, None, 1) else slice(start, end, step)
    return views.getitem(b, x, (*[whole] * axis_of(x, dim), part))
