"""These tests need the real frameworks, which `./dev frameworks` installs."""

import sys
from pathlib import Path

import pytest
import torch

sys.path[:0] = [str(Path(__file__).parents[2] / it) for it in ("bench", "tests/pytorch")]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
