"""A whole detector runs from an artifact, through the runtime library, as one CUDA graph."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cli_harness import BUILD, ROOT, assert_close, detfuse, model, node, noise
from small_detector import blank, busy, detector, expected

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    driver, program = folder / "libwatched_driver.so", folder / "npy_host"
    flags = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD},--no-as-needed", "-ldetfuse_sim"]
    words = [HERE / "watched_driver.c", "-shared", "-fPIC", *flags, "-o", driver]
    subprocess.run(["gcc", *words], check=True)
    words = [HERE / "npy_host.c", f"-I{ROOT}/api/include", driver, *flags, "-ldetfuse_runtime"]
    subprocess.run(["gcc", *words, "-o", program], check=True)
    machine = {"DETFUSE_CUDA_DRIVER": driver, "DETFUSE_SIM_DEVICES": "80", "DETFUSE_NVRTC": "none"}

    def run(proto, calls, out):
        (out / "model.onnx").write_bytes(proto.SerializeToString())
        detfuse("compile", out / "model.onnx", "--arch=sm_80", "-o", out)
        files = [out / f"x{i}.npy" for i in range(len(calls))]
        for file, inputs in zip(files, calls, strict=True):
            np.save(file, inputs["x"])
        words = [program, out / "model.dfa", out, *files]
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | machine)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_a_detector_is_one_launch_and_one_wait(host, tmp_path):
    calls = [busy(9, 8), blank(9, 8), busy(5, 6)]
    each = ["run: cuGraphLaunch", "shapes: cuMemcpyDtoHAsync_v2 cuStreamSynchronize"]
    assert host(detector(), calls, tmp_path) == each * len(calls)
    for run, inputs in enumerate(calls):
        for i, wanted in enumerate(expected(inputs)):
            assert_close(np.load(tmp_path / f"{run}.{i}.npy"), wanted)


def test_a_model_without_counts_does_not_wait_for_its_shapes(host, tmp_path):
    inputs = {"x": noise(3, 4)}
    said = host(model([node("Neg", "x")], inputs), [inputs], tmp_path)
    assert said == ["run: cuLaunchKernel", "shapes:"]
    assert_close(np.load(tmp_path / "0.0.npy"), -inputs["x"])
