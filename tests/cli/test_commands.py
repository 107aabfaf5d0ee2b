"""What each verb prints and writes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from cli_harness import BUILD, ROOT, Case, detfuse, model, needs_llvm, node, noise, small_conv

NO_GPU = {"DETFUSE_CUDA_DRIVER": "no-such-driver.so"}


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path, *small_conv())


def test_auto_says_which_device_it_took(case):
    no_llvm = NO_GPU | {"DETFUSE_LLVM": "no-such-llvm.so"}
    assert "using --device ref" in case.call(device="auto", env=no_llvm).stderr
    said = case.call(device="cpu", env=no_llvm, status=1).stderr
    assert "DETFUSE_LLVM names a library that cannot be opened: no-such-llvm.so" in said


@needs_llvm
@pytest.mark.parametrize("device, library", [("cpu", "llvm"), ("sim", "sim")])
def test_a_library_that_was_left_behind_is_named(case, tmp_path, device, library):
    alone = shutil.copy(BUILD / "detfuse", tmp_path)
    env = {"DETFUSE_CACHE_DIR": str(tmp_path / "cache"), "DETFUSE_SIM": "", "DETFUSE_LLVM": ""}
    said = case.refusal(device=device, command=alone, env=env)
    assert f"libdetfuse_{library}.so is missing from {tmp_path}" in said
    assert "driver" not in said and "build" not in said.replace(str(tmp_path), "")


@needs_llvm
def test_only_a_machine_with_an_nvidia_device_is_told_to_install_its_driver(case):
    vendors = {it.read_text() for it in Path("/sys/bus/pci/devices").glob("*/vendor")}
    said = case.call(device="auto", env={"DETFUSE_CUDA_DRIVER": ""}).stderr
    assert "0x10de\n" in vendors or ("has no NVIDIA device" in said and "install" not in said)


def test_auto_never_passes_over_a_gpu(case):
    env = {"DETFUSE_CUDA_DRIVER": str(BUILD / "libdetfuse_sim.so"), "DETFUSE_SIM_DEVICES": "90"}
    assert "no sm_80 GPU, only sm_90" in case.refusal("--arch=sm_80", device="auto", env=env)


def test_bench_makes_up_boxes_that_cover_the_map(tmp_path):
    inputs = {"x": noise(1, 4, 40, 60), "r": noise(5, 4), "i": np.int64([0] * 5)}
    case = Case(tmp_path, model([node("RoiAlign", "x,r,i", spatial_scale=0.25)], inputs), inputs)
    assert '"r" is random boxes in 240x160' in detfuse("bench", case.model, "--device=sim").stderr


def test_cuda_without_a_driver_is_refused(case):
    assert "no-such-driver.so" in case.refusal(device="cuda", env=NO_GPU)


def test_files_keep_the_models_types(case):
    for flags in ([], ["--native-edges"]):
        y = case.run("--precision=fp16", "--check", *flags)["y"]
        assert (y.dtype, y.shape) == (np.float32, (1, 8, 6, 7))


def test_check_fails_when_fp16_overflows(tmp_path):
    proto, inputs = small_conv()
    case = Case(tmp_path, proto, {"x": inputs["x"] * 1e6})
    assert 'check failed: output "y"' in case.refusal("--precision=fp16", "--check")


def test_check_allows_one_step_at_a_quantiser(tmp_path):
    proto, inputs = small_conv()
    quantiser = [node("QuantizeLinear", "y,s", "q"), node("DequantizeLinear", "q,s", "z")]
    weights = {"w": noise(8, 8, 3, 3), "b": noise(8), "s": np.asarray(np.float32(0.5))}
    inputs = {"x": noise(1, 8, 30, 30)}
    case = Case(
        tmp_path, model([*proto.graph.node, *quantiser], inputs, weights, outputs="z"), inputs
    )
    exact = case.run(device="ref")["z"]
    assert np.abs(case.run("--precision=fp16", "--check")["z"] - exact).max() == 0.5
    assert [kernel["ops"][-2:] for kernel in case.kernels()] == [["quantize", "dequantize"]]


def test_the_manual_lists_the_ops_of_the_table():
    assert detfuse("ops").stdout == (ROOT / "docs/ops.md").read_text(), (
        "run `detfuse ops > docs/ops.md`"
    )


def test_invalid_boxes_are_a_warning(tmp_path):
    inputs = {"x": noise(1, 4, 4, 4), "r": np.float32([[0, 0, 2, 2]] * 3), "i": np.int64([0, 1, 7])}
    case = Case(tmp_path, model([node("RoiAlign", "x,r,i")], inputs), inputs)
    assert "warning: 2 boxes" in case.call().stderr


def test_explain_lists_kernels_and_the_guards_that_these_inputs_break(tmp_path):
    inputs = {"x": np.asfortranarray(noise(8, 8))}
    case = Case(tmp_path, model([node("Relu", "x", "a"), node("Tanh", "a")], inputs), inputs)
    report = case.explain()
    (kernel,), (refusal,) = report["kernels"], report["refusals"]
    assert (kernel["kind"], kernel["ops"], kernel["lanes"]) == ("pointwise", ["relu", "tanh"], 4)
    assert (refusal["rule"], refusal["ops"]) == ("guard", ["relu", "tanh"])
    assert refusal["reason"] == 'stride 1 of input "x" is 8 but must be 1'


def test_bench_on_the_simulator_is_not_a_gpu_time(case):
    as_driver = {"DETFUSE_CUDA_DRIVER": str(BUILD / "libdetfuse_sim.so"), "DETFUSE_SIM_NAME": ""}
    for device in ("sim", "cuda"):
        words = ["bench", case.model, "--shape=x=1,8,4,4", "--device", device, "--json"]
        report = json.loads(detfuse(*words, env=as_driver).stdout)
        assert report["median_ms"] > 0 and report["compile_ms"] > 0
        assert not report["gpu_time"] and "says nothing about GPU speed" in report["measures"]


def test_bench_needs_a_size(case):
    assert "--shape" in detfuse("bench", case.model, "--device=sim", status=1).stderr


def test_compile_writes_each_kernel_for_each_architecture(case, tmp_path):
    words = ["compile", case.model, "--precision=fp16", "--arch=sm_80,sm_90a", "-o", case.out]
    cache = {"DETFUSE_CACHE_DIR": str(tmp_path / "cache")}
    assert "0 from the cache" in detfuse(*words, env=cache).stdout
    assert "sm_90a: 0 compiled" in detfuse(*words, env=cache).stdout
    for arch in ("sm_80", "sm_90a"):
        stem = f"{case.out}/k1_conv_mma.{arch}"
        with open(f"{stem}.cu") as source, open(f"{stem}.ptx") as ptx:
            assert not re.search(
                "#include <(?!math.h|string.h)", source.read()
            )  # Those are the host's.
            text = ptx.read()
        assert all(word in text for word in ("mma.sync", "ldmatrix", "cp.async", f".target {arch}"))
        assert np.fromfile(f"{stem}.cubin", np.uint8, 4).tobytes() == b"\x7fELF"


def test_doctor_runs_a_kernel_and_reports_what_is_missing():
    said = detfuse("doctor", env=NO_GPU).stdout
    assert "a test conv passed" in said and "no-such-driver.so" in said
    assert "Install" in detfuse("doctor", status=1, env=NO_GPU | {"DETFUSE_NVRTC": "none"}).stdout
