"""`keep_fp32` reaches the compiler through the C interface."""

import numpy as np
import pytest

import detfuse

MODEL = b"""graph @g(%x: f32[1,1,1,1]) {
  %w = constant 1 : f32[1,1,1,1]
  %y = conv(%x, %w) from "head/conv"
  return %y
}"""


@pytest.mark.parametrize("patterns, expected", [((), 2048), ("head/*", 2049)])
def test_a_kept_node_is_not_narrowed(patterns, expected):
    model = detfuse.compile(MODEL, device="sim", precision="fp16", keep_fp32=patterns)
    assert model(np.full((1, 1, 1, 1), 2049, np.float32)).item() == expected


def test_a_pattern_that_keeps_nothing_is_refused():
    with pytest.raises(ValueError, match='no node to keep in fp32 matches "haed/conv".*head/conv'):
        detfuse.compile(MODEL, device="sim", keep_fp32=["haed/conv"])
