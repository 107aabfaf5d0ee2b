"""ONNX's node tests, for the operators that are a row or a decomposition."""

import re
from pathlib import Path

import pytest
from cli_harness import DEVICES
from node_tests import check, node_tests

OPERATORS = """
ConvInteger Cos DepthToSpace DynamicQuantizeLinear Einsum Elu Erf Gelu IsInf IsNaN LRN
LayerNormalization LogSoftmax LpNormalization MatMulInteger Mean Mish Mod Pow QLinearConv
QLinearMatMul Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceSum
ReduceSumSquare Selu Sign Sin Softplus Softsign SpaceToDepth Swish Trilu Upsample
""".split()
FIXED = "axes", "scales", "start", "limit", "delta"
REFUSED = "test_pow_types_int|test_einsum_batch_diagonal"
# These wrap where they should saturate, and divide 0 by 0. ONNX 1.24 expects what detfuse gives.
OUTDATED = "test_qlinearmatmul_.D_int8|test_l2normalization_axis_0"


@pytest.mark.parametrize("op", OPERATORS)
def test_node_tests(op: str, tmp_path: Path) -> None:
    names = [
        name for name in node_tests(op, doubles=True) if not re.match(f"{REFUSED}|{OUTDATED}", name)
    ]
    for name in names:
        (tmp_path / name).mkdir()
        # Kernels take longer to compile, so they get one test of each operator.
        check(name, tmp_path / name, FIXED, DEVICES if name == names[0] else ["ref"])
