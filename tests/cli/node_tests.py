"""ONNX's own node tests, from the installed package.

@pytest.mark.parametrize("name", node_tests("Gather", "TopK"))
def test_node(name, tmp_path):
    check(name, tmp_path, fixed=["k"])
"""

from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from cli_harness import DEVICES, Case
from onnx import TensorProto, numpy_helper

FOLDER = Path(onnx.__file__).parent / "backend/test/data/node"
TYPES = "FLOAT FLOAT16 INT8 UINT8 INT32 INT64 BOOL".split()


@cache
def operators(doubles: bool) -> dict[str, str]:
    """Of each test that is one node, on types that detfuse and `.npy` files both have."""
    known, found = {getattr(TensorProto, name) for name in TYPES + ["DOUBLE"] * doubles}, {}
    for file in sorted(FOLDER.glob("*/model.onnx")):
        graph = onnx.load(file).graph
        types = {port.type.tensor_type.elem_type for port in [*graph.input, *graph.output]}
        if len(graph.node) == 1 and types <= known and "_expanded" not in file.parent.name:
            found[file.parent.name] = graph.node[0].op_type
    return found


def node_tests(*ops: str, doubles: bool = False) -> list[str]:
    """The names of the tests of these operators. Those on `doubles` are run in float32."""
    missing = set(ops) - set(operators(doubles).values())
    assert not missing, f"ONNX has no test for {missing}"
    return [name for name, op in operators(doubles).items() if op in ops]


def check(
    name: str, folder: Path, fixed: Collection[str] = (), devices: Iterable[str] = DEVICES
) -> None:
    """The inputs that `fixed` names become constants."""
    proto = onnx.load(FOLDER / name / "model.onnx")

    def read(kind: str, i: int) -> np.ndarray:
        x = numpy_helper.to_array(
            onnx.load_tensor(FOLDER / name / f"test_data_set_0/{kind}_{i}.pb")
        )
        return x.astype(np.float32) if x.dtype == np.float64 else x

    for port in [*proto.graph.input, *proto.graph.output]:
        if port.type.tensor_type.elem_type == TensorProto.DOUBLE:
            port.type.tensor_type.elem_type = TensorProto.FLOAT

    inputs = {port.name: read("input", i) for i, port in enumerate(proto.graph.input)}
    for key in [key for key in inputs if key in fixed]:
        proto.graph.initializer.append(numpy_helper.from_array(inputs.pop(key), key))
    case = Case(folder, proto, inputs)
    for device in devices:
        results = case.run(device=device)
        for i, port in enumerate(proto.graph.output):
            got, expected = results[port.name], read("output", i)
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), device
            if expected.dtype.kind != "f":
                np.testing.assert_array_equal(got, expected, device)
                continue
            # ONNX's own relative tolerance, and a little for sums that cancel.
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, 1e-3, 1e-6 * float(largest), err_msg=device)
