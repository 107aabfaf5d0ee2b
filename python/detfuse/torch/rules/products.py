"""Matrix products and attention."""

import math

import torch

from .builder import Builder, Operand, require
from .layers import product, softmax
from .table import rule
from .views import transpose

# PyTorch's attention never holds all the scores of a head, which matters beyond this many.
MAX_SCORES = 1 << 18
LEAST_SIDE = 12  # A matrix with a shorter side fills too little of a tile.
SLIGHT = 1 << 16  # So few multiply-adds cost less than the end of a plan does.


@rule("matmul __matmul__ bmm mm", heavy=True)
def matmul(b: Builder, input: Operand, other: Operand) -> Operand:
    require(min(input.rank, other.rank) >= 2, "an operand is a vector")
    require(b.result.is_floating_point, "it multiplies integers")
    require(b.on_cpu or other.constant is not None, "cuBLAS runs it")
    sides = [b.example(it) for it in (*input.shape[-2:], other.shape[-1])]
    slight = b.example(math.prod([*input.shape, other.shape[-1]])) <= SLIGHT
    thin = min(sides[other.constant is not None :]) < LEAST_SIDE
    require(slight or not thin, "PyTorch is faster for such thin matrices")
    b.at_least(1, input.shape[-1])
    b.equate(input.shape[-1], other.shape[-2])
    b.same(input.shape[-1:], other.shape[-2:-1])
    b.broadcast(*(Operand(0, it.dtype, it.shape[:-2]) for it in (input, other)))
    return product(b, "matmul", [input, other], None)


@rule("addmm baddbmm", heavy=True)
def addmm(
    b: Builder,
    input: Operand,
    first: Operand,
    second: Operand,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Operand:
    require(beta == alpha == 1, "it scales its terms")
    y = matmul(b, first, second)
    b.broadcast(y, input)
    return b.op("add", y, input, dtype=b.result)


@rule("F.scaled_dot_product_attention", heavy=True)
def attention(
    b: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Operand:
    require(attn_mask is None and not is_causal and not dropout_p, "it has a mask")
    require(b.on_cpu and b.result == torch.float32, "PyTorch's fused kernel runs it")
    scores = query.shape[-2] * key.shape[-2]
    require(b.example(scores) <= MAX_SCORES, "PyTorch's fused kernel runs it")
    b.at_least(scores, MAX_SCORES)
    b.fix(query.shape[-1])
    factor = b.number(1 / math.sqrt(b.example(query.shape[-1])) if scale is None else scale)
    logits = b.op("mul", matmul(b, query, transpose(b, key, -2, -1)), factor)
    return matmul(b, softmax(b, logits, -1), value)
