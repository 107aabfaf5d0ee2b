"""Random operators give ONNX Runtime's own result, whether they are taken or left.

`./dev test` runs these on its oldest and newest releases. DETFUSE_FUZZ_SEEDS lengthens a run.
"""

import os
from collections import Counter
from random import Random

import numpy as np
import pytest
from cli_harness import assert_close, model, node, noise
from onnx.helper import get_attribute_value, printable_node
from provider_harness import Pair, needs_provider, plain, settings

pytestmark = needs_provider
SEEDS = int(os.environ.get("DETFUSE_FUZZ_SEEDS", "30"))
AUTO_PADS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
COORDINATES = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"]


def draw(random, values, count=2):
    return [random.choice(values) for _ in range(count)]


def window(random):
    taps = draw(random, [1, 2, 3, 3, 5])
    attributes = {"kernel_shape": taps, "strides": draw(random, [1, 1, 2, 2, 3, 4])}
    attributes["auto_pad"] = random.choice(AUTO_PADS)
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [random.randrange(it) for it in taps * 2]
    if random.random() < 0.3:
        attributes["dilations"] = draw(random, [1, 2, 3])
    return attributes


# Each takes the shape of `x` and the opset, and gives a node and its weights.


def conv(random, shape, opset):
    attributes, groups = window(random), random.choice([1, 1, shape[1]])
    if "pads" in attributes and random.random() < 0.3:
        attributes["pads"] = draw(random, range(5), 4)
    weight = noise(shape[1], shape[1] // groups, *attributes["kernel_shape"])
    return node("Conv", "x,w", group=groups, **attributes), {"w": weight}


def conv_transpose(random, shape, opset):
    attributes = window(random)
    if random.random() < 0.4:
        attributes["output_padding"] = [random.randrange(it) for it in attributes["strides"]]
    if random.random() < 0.3:
        sides = zip(shape[2:], attributes["strides"], strict=True)
        attributes["output_shape"] = [max(n * by + random.randint(-3, 1), 1) for n, by in sides]
    weight = noise(shape[1], 2, *attributes["kernel_shape"])
    return node("ConvTranspose", "x,w", **attributes), {"w": weight}


def pool(random, shape, opset):
    attributes = window(random) | {"ceil_mode": random.randrange(2)}
    if random.random() < 0.5:
        return node("MaxPool", "x", **attributes), {}
    if opset < 19:
        attributes.pop("dilations", None)
    return node("AveragePool", "x", count_include_pad=random.randrange(2), **attributes), {}


def slice_(random, shape, opset):
    count = random.randint(1, 2)
    bounds = [*range(-9, 10), *[2**31 - 1, 2**63 - 1, -(2**31), -(2**63), 2**40, 1000, -1000]]
    lists = {"starts": draw(random, bounds, count), "ends": draw(random, bounds, count)}
    lists["axes"] = [it - 4 * random.randrange(2) for it in random.sample(range(4), count)]
    lists["steps"] = draw(random, [1, 1, 2, 3, -1, -1, -2, 100], count)
    return node("Slice", ",".join(["x", *lists])), {k: np.int64(v) for k, v in lists.items()}


def resize(random, shape, opset):
    attributes = {"mode": random.choice(["nearest", "nearest", "linear"])}
    scales = draw(random, [0.3, 0.5, 0.7, 0.75, 1, 1.1, 1.3, 4 / 3, 1.5, 1.7, 2, 2, 3, 4, 7])
    weights = {"roi": np.float32([]), "scales": np.float32([1, 1, *scales])}
    if opset == 10:
        return node("Resize", "x,scales", **attributes), weights
    own = {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(opset, [])
    attributes["coordinate_transformation_mode"] = random.choice(COORDINATES + own)
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    attributes["nearest_mode"] = random.choice(roundings)
    if random.random() < 0.6:
        return node("Resize", "x,roi,scales", **attributes), weights
    sizes = [random.choice([max(2 * side, 1), random.randint(1, 30)]) for side in shape[2:]]
    weights |= {"scales": np.float32([]), "sizes": np.int64([*shape[:2], *sizes])}
    return node(
        "Resize", "x,roi,scales,sizes" if opset < 13 else "x,,,sizes", **attributes
    ), weights


def pad(random, shape, opset):
    mode = random.choice(["constant", "edge", "reflect", *["wrap"] * (opset >= 19)])
    pads = [0, 0, *draw(random, range(-2, 4)), 0, 0, *draw(random, range(-2, 4))]
    if opset == 10:
        return node("Pad", "x", mode=mode, pads=pads, value=1.5), {}
    return node("Pad", "x,pads,v", mode=mode), {"pads": np.int64(pads), "v": np.float32(1.5)}


def reduction(random, shape, opset):
    op = random.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "Softmax", "Global"])
    axes = [it - 4 * random.randrange(2) for it in random.sample(range(4), random.randint(1, 3))]
    if op == "Global":
        return node(random.choice(["GlobalAveragePool", "GlobalMaxPool"]), "x"), {}
    if op == "Softmax":
        return node(op, "x", axis=axes[0]), {}
    if opset < (13 if op == "ReduceSum" else 18):
        return node(op, "x", axes=axes, keepdims=random.randrange(2)), {}
    return node(op, "x,axes", keepdims=random.randrange(2)), {"axes": np.int64(axes)}


def reshape(random, shape, opset):
    sizes = random.choice([[0, -1], [-1, 0], [0, 0, -1], [-1], [0, -1, 0, 1], [-1, 1, 0, 0]])
    return node("Reshape", "x,sizes"), {"sizes": np.int64(sizes)}


def top_k(random, shape, opset):
    attributes = {"axis": random.randrange(4)}
    if opset > 10:
        attributes |= {"largest": random.randrange(2), "sorted": random.choice([1, 1, 0])}
    operator = node("TopK", "x,k", "values", **attributes)
    operator.output.append("y")
    return operator, {"k": np.int64([random.choice([0, 1, 1, 2, 5])])}


def arg_max(random, shape, opset):
    attributes = {"axis": random.randrange(4), "keepdims": random.randrange(2)}
    if opset >= 12:
        attributes["select_last_index"] = random.randrange(2)
    return node(random.choice(["ArgMax", "ArgMin"]), "x", **attributes), {}


def gather(random, shape, opset):
    op, axis = random.choice(["Gather", "GatherElements", "GatherND"]), random.randrange(4)
    if op == "GatherND":
        return node(op, "x,at"), {"at": np.int64([[0, 0, it] for it in draw(random, range(-2, 3))])}
    at = np.int64(draw(random, range(-3, 3), 4))
    return node(op, "x,at", axis=axis), {"at": at.reshape(np.roll([4, 1, 1, 1], axis))}


def scatter(random, shape, opset):
    axis, modes = random.randrange(1, 4), ["none", "add", "mul", *["min", "max"] * (opset >= 18)]
    attributes = {"reduction": random.choice(modes)} if opset >= 16 else {}
    at = np.int64(draw(random, range(-2, 2), 3)).reshape(np.roll([3, 1, 1, 1], axis))
    op = "ScatterElements" if opset > 10 else "Scatter"
    return node(op, "x,at,new", axis=axis, **attributes), {"at": at, "new": noise(*at.shape)}


def grid_sample(random, shape, opset):
    modes = ["linear", "nearest", "cubic"] if opset >= 20 else ["bilinear", "nearest", "bicubic"]
    attributes = {"mode": random.choice(modes), "align_corners": random.randrange(2)}
    attributes["padding_mode"] = random.choice(["zeros", "border", "reflection"])
    grid = noise(1, 5, 6, 2, seed=random.randrange(99))
    grid[:, :2] = np.round(grid[:, :2] * 2) / 2  # On borders and ties.
    return node("GridSample", "x,grid", **attributes), {"grid": grid}


def cumsum(random, shape, opset):
    attributes = {"exclusive": random.randrange(2), "reverse": random.randrange(2)}
    return node("CumSum", "x,axis", **attributes), {"axis": np.int64(random.randrange(-4, 4))}


def early(random, shape, opset):
    """The forms of opsets 7 to 9."""
    kind = random.choice([conv, pool, pad, reduction, "Slice", "Upsample", "Upsample"])
    if kind == "Slice":
        start, end = draw(random, [*range(-9, 10), 2**63 - 1])
        return node(kind, "x", starts=[start], ends=[end], axes=[random.randrange(4)]), {}
    if kind != "Upsample":
        operator, weights = kind(random, shape, 10)
        for it in list(operator.attribute):
            if kind is pool and it.name in ("ceil_mode", "dilations"):
                operator.attribute.remove(it)
        return operator, weights
    mode, scales = random.choice(["nearest", "linear"]), draw(random, [1, 1.3, 1.5, 2, 2, 3])
    scales = np.float32([1, 1, *scales])
    if opset == 9:
        return node(kind, "x,scales", mode=mode), {"scales": scales}
    return node(kind, "x", mode=mode, scales=scales.tolist()), {}


OPSETS = {early: [7, 8, 9], grid_sample: [16, 20, 22], gather: [11, 13], cumsum: [11, 14]}
TIED = [top_k, arg_max]  # Their inputs are rounded.


def is_defined(operator, weights, shape):
    """For the others some release of ONNX Runtime itself reads past a tensor, or divides by 0."""
    given = {it.name: get_attribute_value(it) for it in operator.attribute}
    sides = np.array(shape[2:])
    if given.get("mode") in (b"reflect", b"wrap"):
        pads = np.reshape(given.get("pads", weights.get("pads")), (2, 4))[:, 2:]
        return (pads < sides + pads.clip(max=0).sum(0)).all()
    if operator.op_type in ("GridSample", "ArgMax", "ArgMin", "GatherND", "TopK"):
        return all(shape)
    if "kernel_shape" not in given:
        return True
    reach = (np.array(given["kernel_shape"]) - 1) * given.get("dilations", 1) + 1
    if operator.op_type == "ConvTranspose":
        unpadded = (sides - 1) * given["strides"] + reach
        return sides.all() and (given.get("output_shape", unpadded) <= unpadded).all()
    return "Pool" not in operator.op_type or shape[1] % 8 != 0 or (sides >= reach).all()


def attempt(session, inputs):
    try:
        return session.run(None, inputs)[0]
    except Exception:  # ONNX Runtime's have no other base.
        return None


def compare(make, seed):
    """Counts the results that were compared, and those of them from a node that was taken."""
    random = Random(f"{make.__name__} {seed}")
    channels = random.choice([1, 3, 16])
    opset = random.choice(OPSETS.get(make, [10, 11, 13, 17, 19, 22]))

    def draw_shape():
        sides = draw(random, [0, 1, 2, 3, *range(1, 15), 10, 20, 40])
        return [random.choice([1] * 8 + [2, 0]), channels, *sides]

    shapes = [draw_shape() for _ in range(random.choice([1, 8]))]
    operator, weights = make(random, shapes[0], opset)
    declared = {"x": ["n", channels, "h", "w"]} if len(shapes) > 1 else {}
    proto = model([operator], {"x": noise(*shapes[0])}, weights, opset, shapes=declared)
    alone = attempt_to_open(proto)
    if alone is None:
        return Counter()
    pair, compared = Pair(proto, session_options=settings(4), greedy=True, threads=1), 0
    for shape in filter(lambda it: is_defined(operator, weights, it), shapes):
        inputs = {"x": noise(*shape).round() if make in TIED else noise(*shape)}
        got, expected = attempt(pair.ours, inputs), attempt(alone, inputs)
        if expected is None:
            continue
        try:
            assert got is not None
            assert_close(got, expected)
        except AssertionError as error:
            error.add_note(f"seed {seed}, opset {opset}, {shape}, {printable_node(operator)}")
            raise
        compared += 1
    return Counter(compared=compared, taken=compared * pair.ran()["detfuse"])


def attempt_to_open(proto):
    try:
        return plain(proto, settings(4))
    except Exception:
        return None


@pytest.mark.parametrize(
    "make", [conv, conv_transpose, pool, slice_, resize, pad, reduction, reshape]
)
def test_the_result_is_onnx_runtimes(make):
    counts = sum((compare(make, seed) for seed in range(SEEDS)), Counter())
    assert counts["compared"] >= SEEDS and counts["taken"] >= counts["compared"] / 3


@pytest.mark.parametrize("make", [top_k, arg_max, gather, scatter, grid_sample, cumsum, early])
def test_so_it_is_for_selection_indexing_and_early_opsets(make):
    counts = sum((compare(make, seed) for seed in range(SEEDS // 2)), Counter())
    assert counts["compared"] >= SEEDS / 3 and counts["taken"] >= counts["compared"] / 3
