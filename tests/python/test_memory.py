"""The host's pool of workspaces, as the process's memory shows it."""

import multiprocessing
import resource
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import detfuse

# A map of 64 channels lies between two steps.
WIDE = b"""graph @g(%x: f32[1,1,h,w]) {
  %up = constant 0.5 : f32[64,1,1,1]  %down = constant 0.25 : f32[1,64,1,1]
  %wide = conv(%x, %up)  %pooled = max_pool(%wide) {kernel=[2,2], strides=[2,2]}
  %y = conv(%pooled, %down)  return %y }"""
SMALL, LARGE = (np.ones((1, 1, side, side), np.float32) for side in (8, 512))
WORKSPACE = LARGE.nbytes * 80
LONG_RUN = 130


def compiled():
    return detfuse.compile(WIDE, device="cpu", threads=1)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture
def workspaces():
    """Counts the large ones. Earlier tests' are gone first."""
    model = compiled()
    for _ in range(LONG_RUN):
        model(SMALL)
    before = resident()
    return lambda: round((resident() - before) / WORKSPACE)


def test_threads_and_models_share_one_workspace_until_requests_are_small(workspaces):
    models, threads = [compiled(), compiled()], [ThreadPoolExecutor(1) for _ in range(3)]
    for thread in threads:
        for model in models:
            assert (thread.submit(model, LARGE).result() == 8).all()
    assert workspaces() == 1
    for _ in range(LONG_RUN):
        models[0](SMALL)
    assert workspaces() == 0


def test_a_workspace_goes_with_its_model(workspaces):
    model = compiled()
    model(LARGE)
    assert workspaces() == 1
    del model
    assert workspaces() == 0


@pytest.mark.parametrize("plans, repeats", [(1, 1), (1, 50), (70, 2)])
def test_a_load_with_regular_large_runs_keeps_its_workspace(workspaces, plans, repeats):
    large, others = compiled(), [compiled() for _ in range(plans)]
    for _ in range(4):
        large(LARGE)
        for model in others:
            for _ in range(repeats):
                model(SMALL)
        assert workspaces() >= 1


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_that_is_forked_amid_runs_has_a_working_pool():
    model, stop = compiled(), threading.Event()

    def serve():
        while not stop.is_set():
            model(SMALL)

    with ThreadPoolExecutor(2) as pool:
        serving = [pool.submit(serve) for _ in range(2)]
        try:
            for _ in range(30):
                child = multiprocessing.get_context("fork").Process(
                    target=lambda: sys.exit(int((model(SMALL) != 8).any())), daemon=True
                )
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop.set()
    assert [it.result() for it in serving] == [None, None]


def test_a_start_from_the_cache_does_not_open_llvm(tmp_path):
    script = f"""import detfuse, numpy
model = detfuse.compile({WIDE!r}, device="cpu", cache_dir={str(tmp_path)!r})
print(model(numpy.ones((1, 1, 2, 2), "f")).item(), "_llvm.so" in open("/proc/self/maps").read())"""
    starts = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert starts == ["8.0 True\n", "8.0 False\n"]


@pytest.fixture
def allocated():
    """Counts NumPy's bytes. The heap may keep what is freed, so the resident size cannot tell."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def test_a_large_result_lends_its_memory_to_the_next_only_once_every_view_has_gone(allocated):
    model = detfuse.compile(b"graph @g(%x: f32[n,4]) { %y = neg(%x)  return %y }", device="cpu")
    x = np.ones((1 << 23, 4), np.float32)
    first = model(x)
    address, corner = first.ctypes.data, first[:2].T[1:]
    del first
    second = model(x * 2)
    assert (corner == -1).all() and (second == -2).all()
    held = allocated()
    del corner
    assert allocated() > held - x.nbytes // 2 and model(x).ctypes.data == address
    model(x[:1])
    assert allocated() < held - x.nbytes // 2
