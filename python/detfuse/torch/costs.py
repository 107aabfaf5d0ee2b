"""The multiply-adds of PyTorch's ops."""

from collections.abc import Sequence
from typing import Any

from .rules.builder import Dim

PRODUCTS = {"__matmul__", "bmm", "dot", "linear", "matmul", "mm", "mv"}
FUSED_ATTENTION = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


def products(
    verb: str, args: Sequence[Any], shapes: Sequence[Sequence[Dim]], result: Sequence[Dim]
) -> list[list[Dim]]:
    """An op's multiply-adds, as a sum of products. `shapes` are those of its tensors."""
    if "conv" in verb and len(shapes) > 1 and len(shapes[1]) > 2:
        transposed = "transpose" in verb or verb.endswith("convolution") and args[6] is True
        return [[*(shapes[0] if transposed else result), *shapes[1][1:]]]
    if verb in PRODUCTS or verb in ("addmm", "baddbmm"):
        return [[*result, shapes[0 if verb in PRODUCTS else 1][-1]]]
    if "scaled_dot_product" in verb:
        return [[*it, shapes[1][-2]] for it in (shapes[0], result)]
    if verb in FUSED_ATTENTION:
        tokens, weights = shapes[0][:-1], [it for it in shapes[1:] if len(it) == 2]
        return [[2, *shapes[0], tokens[-1]], *([*tokens, *it] for it in weights)]
    if verb == "multi_head_attention_forward":
        (*_, width), keys = shapes[0], shapes[1]
        return [[2, *shapes[0], width], [2, *keys, width], [2, *shapes[0], keys[0]]]
    if verb == "einsum" and len(shapes) == 2 and isinstance(args[0], str):
        terms = args[0].replace(" ", "").partition("->")[0].replace("...", ".").split(",")
        extents: dict[Any, Dim] = {}
        for term, shape in zip(terms, shapes, strict=True):
            before, _, after = term.partition(".")
            spare = range(len(shape) - len(before) - len(after), 0, -1)
            extents |= {
                k: it for k, it in zip([*before, *spare, *after], shape, strict=True) if it != 1
            }
        return [[*extents.values()]]
    return []


def percent(part: int, whole: int) -> str:
    """Only all is 100%, and only nothing is 0%."""
    tenths = 1000 * part // max(whole, 1)
    return "under 0.1%" if part and not tenths else f"{tenths / 10:g}%"
