"""ONNX's operators that read and write by indices, against its node tests and ONNX Runtime."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from cli_harness import DEVICES, Case, assert_close, model, node, noise
from node_tests import check, node_tests

Arrays = dict[str, np.ndarray]

OPERATORS = """Compress CumSum Gather GatherElements GatherND GridSample NonZero Scatter
    ScatterElements ScatterND"""


def ints(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def agrees(
    folder: Path, proto: onnx.ModelProto, inputs: Arrays, devices: Sequence[str] = DEVICES
) -> Case:
    """Holds each device to ONNX Runtime on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    case, expected = Case(folder, proto, inputs), session.run(None, inputs)
    for device in devices:
        results = case.run(device=device)
        for port, value in zip(proto.graph.output, expected, strict=True):
            assert_close(results[port.name], value, 1e-5)
    return case


def ops_of(case: Case) -> set[str]:
    return {op for kernel in case.kernels() for op in kernel["ops"]}


@pytest.mark.parametrize(
    "name",
    [name for name in node_tests(*OPERATORS.split(), doubles=True) if "volumetric" not in name],
)
def test_node(name: str, tmp_path: Path) -> None:
    check(name, tmp_path, fixed=["axis"])


@pytest.mark.parametrize("name", ["test_slice", "test_slice_neg", "test_slice_neg_steps"])
def test_node_with_bounds_that_the_run_tells(name: str, tmp_path: Path) -> None:
    check(name, tmp_path, fixed=["axes", "steps"])


def test_every_way_to_sample_a_grid(tmp_path: Path) -> None:
    grid = noise(2, 5, 6, 2) * 2
    grid[0, 0] = np.linspace(-1.5, 1, 6)[:, None]  # Ties, and the borders.
    inputs = {"x": noise(2, 3, 4, 5), "grid": grid}
    ways = itertools.product(
        ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    )
    nodes = [
        node(
            "GridSample", "x,grid", f"y{i}", mode=mode, padding_mode=padding, align_corners=aligned
        )
        for i, (mode, padding, aligned) in enumerate(ways)
    ]
    agrees(tmp_path, model(nodes, inputs, opset=20, outputs=[it.output[0] for it in nodes]), inputs)


def test_running_sums(tmp_path: Path) -> None:
    inputs = {"x": noise(3, 40), "n": ints([[2**53 + 1, -5, 2**40]])}
    nodes = [
        node("CumSum", "x,last", "a", exclusive=1),
        node("CumSum", "x,first", "b", reverse=1),
        node("CumSum", "n,last", "c"),
    ]
    proto = model(nodes, inputs, {"last": ints(-1), "first": ints(0)}, outputs="abc")
    case = agrees(tmp_path, proto, inputs)
    assert case.run()["c"].tolist() == inputs["n"].cumsum(1).tolist()


def test_indices_of_any_rank(tmp_path: Path) -> None:
    rng = np.random.default_rng(0)
    inputs = {
        "x": noise(3, 4, 5, 2),
        "one": ints(-2),
        "table": rng.integers(-4, 4, (2, 3)).astype(np.int32),
        "pairs": rng.integers(-4, 4, (3, 2, 3, 2)),
        "few": rng.integers(-4, 4, (2, 7, 3, 1)),
    }
    nodes = [
        node("Gather", "x,one", "a", axis=2),
        node("Gather", "x,table", "b", axis=1),
        node("GatherND", "x,pairs", "c", batch_dims=1),
        node("GatherElements", "x,few", "d", axis=1),
    ]
    agrees(tmp_path, model(nodes, inputs, outputs="abcd"), inputs)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_repeated_indices_take_effect_in_order(reduction: str, tmp_path: Path) -> None:
    rng = np.random.default_rng(0)
    inputs = {
        "x": noise(3, 2, 4),
        "rows": rng.integers(-2, 2, (2, 3, 2, 2)),
        "u": noise(2, 3, 2, 4),
        "places": rng.integers(-3, 3, (9, 2, 3)),
        "v": noise(9, 2, 3),
    }
    nodes = [
        node("ScatterND", "x,rows,u", "a", reduction=reduction),
        node("ScatterElements", "x,places,v", "b", reduction=reduction),
    ]
    agrees(tmp_path, model(nodes, inputs, opset=18, outputs="ab"), inputs)


def test_each_coordinate_must_be_in_range(tmp_path: Path) -> None:
    inputs = {"x": noise(3, 4), "at": ints([[0, 4]])}
    case = Case(tmp_path, model([node("GatherND", "x,at")], inputs), inputs)
    for device in DEVICES:
        assert "out of range" in case.refusal(device=device)


def test_constant_indices_in_no_order_are_one_gather(tmp_path: Path) -> None:
    inputs, order = {"x": noise(2, 200)}, np.random.default_rng(0).permutation(200)
    case = agrees(tmp_path, model([node("Gather", "x,at", axis=1)], inputs, {"at": order}), inputs)
    assert ops_of(case) == {"gather"}


def coordinates(*axes: Sequence[int]) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).astype(np.int64)


@pytest.mark.parametrize(
    ("indices", "is_a_box"),
    [
        (coordinates([1]), True),
        (coordinates([0, 1, 2], [1, 2]), True),
        (coordinates([-2, -1], [3], [0, 1]), True),
        (coordinates([-1, 0]), False),
        (coordinates([0, 2], [1, 2]), False),
        (coordinates([0, 1], [1, 2]).transpose(1, 0, 2), False),
        (coordinates([1, 1], [0, 1]), False),
        (ints([[0, 0], [1, 1]]), False),
    ],
)
def test_assignment_to_a_slice(indices: np.ndarray, is_a_box: bool, tmp_path: Path) -> None:
    x = noise(3, 4, 5)
    inputs = {"x": x, "u": noise(*indices.shape[:-1], *x.shape[indices.shape[-1] :])}
    proto = model([node("ScatterND", "x,at,u")], inputs, {"at": indices})
    assert ("scatter" not in ops_of(agrees(tmp_path, proto, inputs, ["ref"]))) == is_a_box


def test_assignment_to_a_slice_of_any_size(tmp_path: Path) -> None:
    """`x[:, 2:4] = -x[:, 2:4]`, as PyTorch writes it."""
    inputs = {"x": noise(6, 5)}
    constants = {"zero": 0, "one": 1, "two": [2], "four": [4], "second": [1], "last": [-1]}
    nodes = [
        node("Slice", "x,two,four,second", "part"),
        node("Neg", "part", "u"),
        node("Shape", "u", "box"),
        node("Gather", "box,zero", "n"),
        node("Range", "zero,n,one", "rows"),
        node("Unsqueeze", "rows,second", "column"),
        node("Expand", "column,box", "i"),
        node("Expand", "columns,box", "j"),
        node("Unsqueeze", "i,last", "i1"),
        node("Unsqueeze", "j,last", "j1"),
        node("Concat", "i1,j1", "at", axis=-1),
        node("ScatterND", "x,at,u"),
    ]
    weights = {name: ints(value) for name, value in (constants | {"columns": [2, 3]}).items()}
    proto = model(nodes, inputs, weights, shapes={"x": ["n", 5]})
    assert "scatter" not in ops_of(agrees(tmp_path, proto, inputs))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_whose_bounds_the_run_tells(step: int, tmp_path: Path) -> None:
    pairs = list(itertools.product([0, 2, -2, -9, 2**62], [0, 4, -1, -(2**63), 9]))
    inputs = {"x": noise(6, 2), "bounds": ints(pairs)}
    weights, nodes = {"zero": ints([0]), "one": ints([1]), "step": ints([step])}, []
    for i in range(len(pairs)):
        weights[f"row{i}"] = ints(i)
        nodes += [
            node("Gather", f"bounds,row{i}", f"pair{i}"),
            node("Gather", f"pair{i},zero", f"start{i}"),
            node("Gather", f"pair{i},one", f"end{i}"),
            node(
                "Slice",
                f"x,{'zero' if pairs[i][0] == 0 else f'start{i}'},end{i},zero,step",
                f"y{i}",
            ),
        ]
    outputs = [f"y{i}" for i in range(len(pairs))]
    agrees(tmp_path, model(nodes, inputs, weights, outputs=outputs), inputs, ["ref"])


def picking(between: str, longer: int = 0) -> tuple[onnx.ModelProto, Arrays]:
    """`y = x; y[mask] = f(x[mask])`, where each use computes the mask and its coordinates anew."""
    inputs = {"x": noise(7 + longer, 3), "score": noise(7)}
    nodes = []
    for i in "01":
        nodes += [
            node("Greater", "score,zero", f"mask{i}"),
            node("NonZero", f"mask{i}", f"across{i}"),
            node("Transpose", f"across{i}", f"rows{i}"),
        ]
    nodes += [
        node("GatherND", "x,rows0", "picked"),
        node(between, "picked", "changed", **({"axis": 0} if between == "Softmax" else {})),
        node("ScatterND", "x,rows1,changed"),
    ]
    shapes = {"x": ["m" if longer else "n", 3], "score": ["n"]}
    return model(nodes, inputs, {"zero": np.array(0, np.float32)}, shapes=shapes), inputs


@pytest.mark.parametrize(
    ("between", "longer", "scatters"), [("Tanh", 0, False), ("Softmax", 0, True), ("Tanh", 2, True)]
)
def test_rows_that_are_put_back(between: str, longer: int, scatters: bool, tmp_path: Path) -> None:
    ops = [op for it in agrees(tmp_path, *picking(between, longer)).kernels() for op in it["ops"]]
    assert (ops.count("nonzero"), "scatter" in ops) == (int(scatters), scatters)


def test_the_coordinates_of_a_mask_of_whole_rows(tmp_path: Path) -> None:
    inputs = {"mask": noise(5, 1, 1) > 0}
    nodes = [
        node("Expand", "mask,shape", "wide"),
        node("NonZero", "wide"),
        node("Cast", "wide", "ones", to=onnx.TensorProto.INT64),
        node("ReduceSum", "ones", "count", keepdims=0),
    ]
    proto = model(nodes, inputs, {"shape": ints([1, 2, 3])}, outputs=["y", "count"])
    agrees(tmp_path, proto, inputs)
