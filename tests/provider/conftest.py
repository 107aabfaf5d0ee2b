import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "cli"))


@pytest.fixture
def apart(monkeypatch):
    """Runs a function in a process of its own, since the GPUs are listed once."""
    from cli_harness import BUILD, DEVICE

    if DEVICE != "cuda":
        monkeypatch.setenv("DETFUSE_CUDA_DRIVER", str(BUILD / "libdetfuse_sim.so"))
        monkeypatch.setenv("DETFUSE_SIM_DEVICES", "80,80")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
