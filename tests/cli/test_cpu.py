"""The command on the CPU."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from cli_harness import ROOT, Case, assert_close, detfuse, exported, needs_llvm, small_conv

pytestmark = needs_llvm
NO_GPU = {"DETFUSE_CUDA_DRIVER": "no-such-driver.so"}


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path, *small_conv())


def test_auto_takes_it_when_there_is_no_gpu(case):
    assert "using --device cpu" in case.call("--check", device="auto", env=NO_GPU).stderr
    words = ["explain", case.model, "--json", "--isa=portable", "--disable=conv_winograd"]
    report = json.loads(detfuse(*words, env=NO_GPU).stdout)
    assert report["arch"] == "portable"
    assert [(it["kind"], it["lanes"]) for it in report["kernels"]] == [("conv_direct", 4)]


def test_it_needs_no_nvrtc_and_says_that_it_computes_in_fp32(case):
    done = case.call("--precision=fp16", device="cpu", env={"DETFUSE_NVRTC": "none"})
    assert done.stderr == "detfuse: the CPU computes in fp32, whatever --precision says\n"
    assert_close(np.load(case.out / "y.npy"), case.run(device="ref")["y"], 1e-6)


def test_threads_are_at_most_the_cores_that_it_may_use(case):
    words = ["bench", case.model, *case.inputs, "--device=cpu", "--json"]
    more = {"DETFUSE_OVERSUBSCRIBE": "1"}
    assert "on 5 threads" in detfuse(*words, "--threads=5", env=more).stdout
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        report = json.loads(detfuse(*words).stdout)
        assert "on 1 thread" in detfuse(*words, "--threads=5").stdout
    finally:
        os.sched_setaffinity(0, allowed)
    assert (
        "on 1 thread" in report["measures"] and report["peak_bytes"] > 0 and not report["gpu_time"]
    )


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("made_for, runs_on", [("cpu", "cpu"), ("cpu", "sim"), ("sim", "cpu")])
def test_a_dump_runs_on_either_device(made_for, runs_on, isa, tmp_path):
    path, inputs, expected = exported("inverted_residual.traced")
    Case(tmp_path, path, inputs).run("--dump-dir", tmp_path / "dump", "--isa", isa, device=made_for)
    (dump,) = (tmp_path / "dump").glob("*-lanes.dfir")
    assert_close(Case(tmp_path, dump, inputs).run(device=runs_on)["out0"], expected["out0"])


@pytest.mark.parametrize("name", ["written", "fused"])
def test_stored_format_1(name, tmp_path):
    samples = ROOT / "tests/samples/dfir-1"
    inputs = {key: np.load(samples / f"{key}.npy") for key in ("image", "boxes", "batch")}
    got = Case(tmp_path, samples / f"{name}.dfir", inputs).run(device="cpu")
    assert_close(got["masks"], np.load(samples / "masks.npy"), 1e-2)


def test_each_instruction_set_keeps_to_its_registers(case, tmp_path):
    for isa, used, unused in (("portable", "%xmm", "%ymm"), ("avx2", "%ymm", "%zmm")):
        flags = ["--isa", isa, "--disable=conv_winograd", "--dump-dir", tmp_path / isa]
        case.run(*flags, device="cpu")
        assembly = (tmp_path / isa / "k0_conv_direct.s").read_text()
        assert used in assembly and unused not in assembly


@pytest.mark.skipif(not shutil.which("llc-19"), reason="no llc")
@pytest.mark.parametrize("name", ["mask_head", "torchvision_pooler", "semantic_head"])
def test_the_portable_kernels_compile_for_arm(name, tmp_path):
    model = exported(f"{name}.traced")[0]
    detfuse("compile", model, "--device=cpu", "--isa=portable", "-o", tmp_path)
    command = ["llc-19", "-mtriple=aarch64-linux-gnu", "-o", "-"]
    assembly = [
        subprocess.check_output([*command, file], text=True) for file in tmp_path.glob("*.ll")
    ]
    assert "fmla" in "".join(assembly)
