"""Each mismatch of GPU, driver, NVRTC and artifact is resolved or named, by `doctor` too."""

import subprocess
import sysconfig
from pathlib import Path

import pytest
from cli_harness import BUILD, DEVICE, Case, assert_close, detfuse, small_conv

pytestmark = pytest.mark.skipif(DEVICE != "sim", reason="imitates other machines")

NVRTC_12 = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
needs_12 = pytest.mark.skipif(not NVRTC_12.exists(), reason="needs NVRTC 12")


def machine(gpu, driver=13000, nvrtc=None):
    env = {"DETFUSE_SIM_DEVICES": str(gpu), "DETFUSE_SIM_DRIVER": str(driver)}
    env["DETFUSE_CUDA_DRIVER"] = str(BUILD / "libdetfuse_sim.so")
    return env | ({"DETFUSE_NVRTC": str(nvrtc)} if nvrtc else {})


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path, *small_conv())


def runs(case, env, *flags):
    got = case.run(*flags, device="cuda", env=env)["y"]
    case.model = case.out.parent / "model.onnx"
    assert_close(got, case.run(device="ref")["y"], 1e-2)


def compile_ahead(case, arch, env=None):
    folder = case.model.parent / "ahead"
    detfuse("compile", case.model, "--arch", arch, "--precision=fp16", "-o", folder, env=env)
    case.model = folder / "model.dfa"


@needs_12
@pytest.mark.parametrize("gpu", [61, 90, 120])
def test_nvrtc_12_serves_pascal_hopper_and_a_gpu_that_it_does_not_know(case, gpu):
    env = machine(gpu, nvrtc=NVRTC_12)
    runs(case, env, "--precision=fp16")
    assert "FAILED" not in detfuse("doctor", env=env).stdout


@pytest.mark.parametrize(
    ("env", "advice"),
    [(machine(61), "nvidia-cuda-nvrtc-cu12"), (machine(80, driver=12040), "driver")],
    ids=["pascal under 13", "nvrtc newer than the driver"],
)
def test_what_to_install_is_named(case, env, advice):
    said = case.refusal(device="cuda", env=env)
    assert advice in said and "install" in said.lower()
    assert said.strip()[-40:] in detfuse("doctor", env=env, status=1).stdout


@pytest.mark.parametrize("gpu", [86, 120])
def test_an_artifact_runs_on_a_later_gpu(case, gpu):
    compile_ahead(case, "sm_80")
    runs(case, machine(gpu, nvrtc="none"))


@pytest.mark.parametrize(("arch", "gpu"), [("sm_80", 75), ("sm_90a", 120)])
def test_an_artifact_with_nothing_for_the_gpu_names_both(case, arch, gpu):
    compile_ahead(case, arch)
    said = case.refusal(device="cuda", env=machine(gpu))
    assert f"compiled for {arch}" in said and f"--arch sm_{gpu}" in said


def test_an_artifact_newer_than_the_driver_names_both(case):
    compile_ahead(case, "sm_80")
    said = case.refusal(device="cuda", env=machine(80, driver=12040))
    assert "NVRTC 13.0" in said and "12.4" in said


@needs_12
def test_ptx_a_minor_version_past_the_driver_is_named(case):
    compile_ahead(case, "sm_80", {"DETFUSE_NVRTC": str(NVRTC_12)})
    assert "PTX is newer than the driver" in case.refusal(device="cuda", env=machine(90, 12000))


def test_no_driver(case):
    env = {"DETFUSE_CUDA_DRIVER": "no-such-driver.so"}
    assert "no-such-driver.so" in case.refusal(device="cuda", env=env)
    assert "no-such-driver.so" in detfuse("doctor", env=env).stdout


def test_the_toolkits_stub(case, tmp_path):
    # Every function of the real one returns CUDA_ERROR_STUB_LIBRARY.
    listing = subprocess.check_output(["nm", "-Dj", "--defined-only", BUILD / "libdetfuse_sim.so"])
    source = b"".join(b"int %s() { return 34; }\n" % name for name in listing.split())
    stub = tmp_path / "libcuda.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", stub], input=source, check=True)
    env = {"DETFUSE_CUDA_DRIVER": str(stub)}
    assert "toolkit's stub" in case.refusal(device="cuda", env=env)
    assert "toolkit's stub" in detfuse("doctor", env=env).stdout
