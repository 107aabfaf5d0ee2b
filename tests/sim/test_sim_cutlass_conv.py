"""CUTLASS's own Hopper conv: im2col and tiled loads, mbarriers, wgmma and an im2col store."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from sim_harness import (
    LIBRARY,
    call,
    cuda_home,
    cutlass_includes,
    download,
    fails,
    gpu,
    launch,
    load,
    operand,
    upload,
)


@pytest.fixture(scope="module")
def conv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conv")
    source = Path(__file__).with_name("sim_cutlass_conv.cu")
    nvcc = [cuda_home() / "bin/nvcc", source, "-w", "-DNDEBUG", "--expt-relaxed-constexpr"]
    nvcc += cutlass_includes()
    subprocess.run([*nvcc, "-ptx", "-arch=sm_90a", "-o", folder / "conv.ptx"], check=True)
    host = ["-DHOST", "-shared", "-Xcompiler=-fPIC", f"-L{cuda_home()}/lib", f"-Xlinker={LIBRARY}"]
    subprocess.run([*nvcc, *host, "-o", folder / "conv.so"], check=True)
    # By its name alone, it could get the Python package's copy of the simulator.
    subprocess.run(
        ["patchelf", "--replace-needed", LIBRARY.name, LIBRARY, folder / "conv.so"], check=True
    )
    return (folder / "conv.ptx").read_bytes(), ctypes.CDLL(str(folder / "conv.so")).prepare


def reference(x, w, near, far, strides, dilations):
    padded = np.pad(x, [(0, 0), *zip(near, far, strict=True), (0, 0)])
    reach = [(taps - 1) * step + 1 for taps, step in zip(w.shape[1:3], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))
    taps = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    return np.einsum("nyxcrs,krsc->nyxk", taps, w)


def check(ptx, prepare, image, filters, *window):
    x, w = operand(1, *image), operand(2, *filters)
    expected = reference(x, w, *window).astype(np.float16)
    with gpu(90):
        tensors = [upload(t.astype(np.float16)) for t in (np.zeros_like(expected), x, w)]
        sizes = (ctypes.c_int * 16)(*image, *filters, *np.ravel(window))
        parameters, shape = ctypes.create_string_buffer(4096), (ctypes.c_int * 5)()
        size = prepare(parameters, shape, sizes, *map(ctypes.c_uint64, tensors))
        assert f"conv_param_0[{size}]".encode() in ptx
        function = load(ptx, "conv")
        call("cuFuncSetAttribute", function, 8, shape[4])
        launch(function, [parameters.raw], tuple(shape[:3]), shape[3], shape[4])
        y = download(tensors[0], expected.size, np.float16)
    np.testing.assert_array_equal(y.reshape(expected.shape), expected)


# Every parameter of the height differs from that of the width.
UNEVEN = (3, 11, 14, 72), (88, 2, 3, 72), (1, 2), (0, 3), (1, 2), (3, 1)


@pytest.mark.parametrize(
    "problem",
    [
        UNEVEN,
        ((2, 9, 6, 64), (64, 3, 1, 64), (2, 0), (1, 0), (3, 1), (1, 2)),
        ((5, 7, 7, 8), (8, 3, 3, 8), (1, 1), (1, 1), (1, 1), (1, 1)),
    ],
)
def test_cutlass_conv(conv, problem):
    check(*conv, *problem)


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (rb"wgmma.wait_group.sync.aligned 0;", b"", "no wgmma.wait_group"),
        (rb"wgmma.wait_group.sync.aligned 1;", b"", "no wait for the read by a wgmma"),
        (rb"wgmma.commit_group.sync.aligned;", b"", "wgmma"),
        (rb"wgmma.fence.sync.aligned;", b"", "no wgmma.fence"),
        (rb"mbarrier.try_wait\S* P1,[^;]*;", b"mov.pred P1, 1;", "race|mbarrier"),
        (rb"fence.proxy.async.shared::cta;", b"", "a bulk store uses .* no fence.proxy.async"),
        (rb"fence.mbarrier_init.release.cluster;", b"", "no fence.* after its mbarrier.init"),
        (rb"cp.async.bulk.wait_group.read 0;", b"", "no wait for the bulk store"),
    ],
)
def test_damaged_cutlass_conv_is_reported(conv, pattern, replacement, report):
    damaged, count = re.subn(pattern, replacement, conv[0])
    assert count > 0
    with fails(719, report):
        check(damaged, conv[1], *UNEVEN)
