"""Guards for code that stands for the original only while some tensors hold no NaN or infinity."""

import math

import torch
from torch.overrides import handle_torch_function

from .nodes import Kind, Node, Value
from .steps import Declined
from .trees import Postponed

# These give finite results for finite operands, short of an overflow.
_TAME = """__add__ __getitem__ __iadd__ __imul__ __isub__ __matmul__ __mul__ __radd__ __rmul__
__rsub__ __sub__ abs adaptive_avg_pool2d add avg_pool2d batch_norm bmm cat chunk clamp clone
contiguous conv2d conv_transpose2d detach dropout elu expand flatten float gelu group_norm
hardsigmoid hardswish hardtanh interpolate layer_norm leaky_relu linear matmul max_pool2d mean mish
mul neg pad permute pixel_shuffle prelu relu relu6 reshape sigmoid silu softmax split stack sub sum
tanh to transpose type_as unbind unflatten unsqueeze view"""
TAME = set(_TAME.split())


def _check(tensor: torch.Tensor) -> bool:
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise Declined("it was given NaN or an infinity")
    return True


def guard(value: Value) -> Node:
    return Node.call(Kind.GUARD, _check, [value], True)


def assume_finite(tensor: torch.Tensor) -> None:
    """For an equivalent. The original code runs in a call in which this does not hold."""
    handle_torch_function(_check, (), tensor)


def is_assumption(func: object) -> bool:
    return func is _check


def require(tensor: torch.Tensor) -> None:
    try:
        _check(tensor)
    except Declined as reason:
        raise Postponed(*reason.args) from None


def _is_tame(node: Node) -> bool:
    args, kwargs = node.arguments()
    numbers = [it for it in (*args, *kwargs.values()) if type(it) in (int, float)]
    divides = (
        node.verb in ("__truediv__", "div")
        and len(args) == 2
        and bool(numbers)
        and all(numbers)
        and type(args[0]) is Value
    )
    return (node.verb in TAME or divides) and all(map(math.isfinite, numbers))


def guards_for(nodes: list[Node], name: str) -> list[Node]:
    """They show that the ops of this name, whose results are finite, get no NaN."""
    needed: dict[Value, None] = {}
    found: list[Node] = []
    for node in reversed(nodes):
        wanted = [it for it in node.results if it in needed and it.example.dtype.is_floating_point]
        is_op = node.kind is Kind.OP
        if is_op and (node.name == name or wanted and _is_tame(node)):
            needed |= dict.fromkeys(it for it in node.operands if it.is_tensor)
        elif node.kind is not Kind.CONSTANT or wanted and not node.func.isfinite().all():
            found += map(guard, wanted)
    return found
