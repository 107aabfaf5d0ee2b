"""Artifacts for CPUs: the JIT's bits with no LLVM, on each instruction set that they hold."""

import json
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
import small_detector
from cli_harness import (
    BUILD,
    DEVICE,
    ROOT,
    Case,
    assert_close,
    detfuse,
    model,
    needs_llvm,
    node,
    noise,
    small_conv,
)

pytestmark = needs_llvm
NO_COMPILER = {"DETFUSE_NVRTC": "none", "DETFUSE_LLVM": "none"}
NO_GPU = {"DETFUSE_CUDA_DRIVER": "none"}
SAMPLE = ROOT / "tests/samples/dfa-4"
ON_ARM = shlex.split(os.environ.get("DETFUSE_TEST_ARM", ""))
needs_qemu = pytest.mark.skipif(not ON_ARM, reason="`./dev test` sets DETFUSE_TEST_ARM")


def compiled(source, folder, *flags, **options):
    detfuse("compile", source, "-o", folder, *flags, **options)
    return folder / "model.dfa"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("source"), small_detector.detector(), {}).model


@pytest.fixture(scope="module")
def artifact(source, tmp_path_factory):
    return compiled(source, tmp_path_factory.mktemp("all"), "--arch=avx512,aarch64,portable,avx2")


def on_x86(processor):
    return ["qemu-x86_64", "-cpu", processor, BUILD / "artifact_host"]


def hosted(host, artifact, inputs, folder):
    """The results of a program on the runtime library alone, or else what it said."""
    (folder := folder / "hosted").mkdir(exist_ok=True)
    for name, x in inputs.items():
        np.save(folder / f"{name}.npy", x)
    words = [*host, artifact, folder, *(folder / f"{name}.npy" for name in inputs)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | NO_COMPILER)
    assert done.returncode in (0, 1), done.stderr
    return done.stderr if done.returncode else list(map(np.load, sorted(folder.glob("[0-9].npy"))))


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize("inputs", [small_detector.busy(9, 5), small_detector.blank()])
def test_it_gives_the_bits_of_the_jit(source, artifact, isa, inputs, tmp_path):
    expected = Case(tmp_path, source, inputs).run("--isa", isa, device="cpu")
    got = Case(tmp_path, artifact, inputs).run("--isa", isa, device="auto", env=NO_COMPILER)
    assert all(np.array_equal(got[name], expected[name]) for name in small_detector.OUTPUTS)


@needs_qemu
@pytest.mark.parametrize("host", ["arm", "qemu64", "Nehalem", "Haswell"])
def test_one_file_serves_each_processor(artifact, host, tmp_path):
    inputs = small_detector.busy()
    results = hosted(ON_ARM if host == "arm" else on_x86(host), artifact, inputs, tmp_path)
    for got, expected in zip(results, small_detector.expected(inputs), strict=True):
        assert_close(got, expected)


@needs_qemu
@pytest.mark.parametrize(
    "isa, host, cause, advice",
    [
        ("avx2", on_x86("Nehalem"), "lacks the instructions of x86-64-v3", "portable"),
        ("avx512", on_x86("Haswell"), "lacks the instructions of x86-64-v4", "avx2"),
        ("avx2,avx512,aarch64", on_x86("Nehalem"), "instructions of x86-64-v3", "portable"),
        ("aarch64", on_x86("Haswell"), "this CPU is x86_64", "avx2"),
        ("portable", ON_ARM, "this CPU is aarch64", "aarch64"),
    ],
)
def test_a_cpu_that_lacks_the_instructions_is_told(source, isa, host, cause, advice, tmp_path):
    artifact = compiled(source, tmp_path, "--device=cpu", "--isa", isa)
    said = hosted(host, artifact, small_detector.busy(), tmp_path)
    assert (
        f"compiled for {isa.replace(',', ', ')}, " in said
        and cause in said
        and f"--isa {advice}\n" in said
    )


@needs_qemu
def test_only_a_plan_that_uses_vnni_needs_it(source, tmp_path):
    floats = compiled(source, tmp_path, "--isa=avx2-vnni")
    assert len(hosted(on_x86("Haswell"), floats, small_detector.busy(), tmp_path)) == 3
    inputs, weights = (
        {"x": np.ones((1, 32, 4, 4), np.uint8)},
        {"w": np.int8(noise(32, 32, 1, 1) * 9)},
    )
    proto = model([node("ConvInteger", "x,w")], inputs, weights)
    integers = compiled(Case(tmp_path, proto, {}).model, tmp_path, "--isa=avx2-vnni")
    assert "lacks the VNNI instructions" in hosted(on_x86("Haswell"), integers, inputs, tmp_path)


def test_a_file_for_both_runs_on_the_gpu_if_there_is_one(source, tmp_path):
    both = compiled(source, tmp_path, "--device=cpu", "--arch=sm_80")
    case = Case(tmp_path, both, small_detector.busy())
    expected = small_detector.expected(small_detector.busy())[1]
    for device in ("cpu", DEVICE):
        assert_close(case.run(device=device, env=NO_COMPILER)["boxes"], expected)

    def taken(env):
        return json.loads(detfuse("bench", both, *case.inputs, "--json", env=env).stdout)["device"]

    gpu = {"DETFUSE_CUDA_DRIVER": str(BUILD / "libdetfuse_sim.so"), "DETFUSE_SIM_DEVICES": "80"}
    assert (taken(gpu), taken(NO_GPU)) == ("cuda", "cpu")
    assert taken(gpu | {"DETFUSE_SIM_DRIVER": "12040"}) == "cpu"
    assert taken(gpu | {"DETFUSE_SIM_DEVICES": "75"}) == "cpu"
    assert "for sm_80" in detfuse("explain", both, env=gpu).stdout
    assert "for sm_80" not in detfuse("explain", both, env=NO_GPU).stdout


def test_an_instruction_set_does_not_overrule_a_gpu_that_is_asked_for(source, tmp_path):
    flags = ["--device", DEVICE, "--isa=avx2"]
    assert detfuse("explain", source, *flags).stdout.startswith("Kernels for sm_")
    said = detfuse("compile", source, *flags, "-o", tmp_path).stdout
    assert re.search(r"for sm_\w+, avx2\n$", said)
    assert detfuse("opt", source, *flags).stdout == detfuse("opt", source).stdout


def test_the_ports_must_have_the_same_types_in_every_plan(source, tmp_path):
    flags = ["--arch=sm_80,avx2", "--precision=fp16", "--native-edges", "-o", tmp_path]
    assert "one type on sm_80" in detfuse("compile", source, *flags, status=1).stderr


def test_a_file_for_one_kind_of_device_names_it_on_the_other(source, artifact, tmp_path):
    inputs = small_detector.busy()
    assert "avx512, aarch64, portable, avx2" in Case(tmp_path, artifact, inputs).refusal()
    for_gpu = compiled(source, tmp_path / "gpu", "--arch=sm_80")
    assert "for sm_80, and it has no plan for a CPU" in Case(tmp_path, for_gpu, inputs).refusal(
        device="cpu"
    )


def test_the_bytes_do_not_depend_on_the_builder(tmp_path):
    source = Case(tmp_path, *small_conv()).model
    artifact = compiled(source, tmp_path / "here", "--isa=avx512")
    flags = [shutil.copy(source, tmp_path / "renamed.onnx"), "--threads=1", "-o", tmp_path]
    words = [BUILD / "detfuse", "compile", *flags, "--isa=avx512"]
    env = os.environ | {"DETFUSE_CACHE_DIR": str(tmp_path / "cold")}
    subprocess.run([*(on_x86("Nehalem")[:3] if ON_ARM else []), *words], check=True, env=env)
    assert (tmp_path / "model.dfa").read_bytes() == artifact.read_bytes()


def test_an_output_named_as_an_artifact_is_that_file_and_no_folder(tmp_path):
    source, out = Case(tmp_path, *small_conv()).model, tmp_path / "out"
    flags, cold = ["--arch=avx2,sm_80"], {"DETFUSE_CACHE_DIR": str(tmp_path / "cold")}
    detfuse("compile", source, *flags, "--embed=net", "-o", out / "net.dfa", env=cold)
    assert {it.name for it in out.iterdir()} == {"net.dfa", "net.c", "net.h"}
    detfuse("compile", source, *flags, "-o", f"{tmp_path}/folder.dfa/")
    assert (out / "net.dfa").read_bytes() == (tmp_path / "folder.dfa/model.dfa").read_bytes()
    refused = detfuse("compile", source, "--all-candidates", "-o", out / "all.dfa", status=1)
    assert "--all-candidates writes none" in refused.stderr


def test_a_run_finds_in_the_cache_all_that_compile_put_there(source, tmp_path):
    cache = tmp_path / "cache"
    compiled(source, tmp_path, "--device=cpu", env={"DETFUSE_CACHE_DIR": str(cache)})
    entries = set(cache.iterdir())
    case = Case(tmp_path, source, small_detector.busy())
    case.call(device="cpu", env={"DETFUSE_CACHE_DIR": str(cache)})
    case.call(device="cpu", env={"DETFUSE_CACHE_DIR": str(fresh := tmp_path / "fresh")})
    assert entries == set(cache.iterdir())
    assert {it.name for it in entries} == {it.name for it in fresh.iterdir()}


@pytest.mark.parametrize("where", ["x86", pytest.param("arm", marks=needs_qemu), "fallbacks"])
def test_the_sample_of_version_4_gives_its_results(where, tmp_path):
    corners = np.abs(noise(2, 9, 4)).cumsum(2)
    inputs = {"x": noise(2, 16, 9, 8), "filter": noise(8, 16, 3, 3), "boxes": corners[0] * 2}
    inputs |= {"batch": np.arange(9) % 2, "corners": corners, "scores": noise(2, 3, 9)}
    inputs |= {"masks": noise(2, 3, 3), "places": np.array([[1, 2, 6, 5], [-2, 0, 3, 12]])}
    names = ["small", "crops", "best", "few", "found", "kept", "pasted"]
    expected = Case(tmp_path, SAMPLE / "model.dfir", inputs).run(device="ref")
    if where == "fallbacks":
        case = Case(tmp_path, SAMPLE / "model.dfa", inputs)
        named = case.run("--strides=crops=256,16,8,2", device="cpu", env=NO_COMPILER)
        results = [named[name] for name in names]
    else:
        host = ON_ARM if where == "arm" else [BUILD / "artifact_host"]
        results = hosted(host, SAMPLE / "model.dfa", inputs, tmp_path)
    for name, got in zip(names, results, strict=True):
        assert_close(got, expected[name])


@pytest.mark.parametrize("targets, remarks", [("avx2,portable", 1), ("avx2,portable,sm_80", 0)])
def test_a_precision_that_no_plan_takes_is_remarked_on_once(targets, remarks, tmp_path):
    words = [ROOT / "examples/hosts/blur.dfir", "--precision=fp16", "--arch", targets]
    assert detfuse("compile", *words, "-o", tmp_path).stderr.count("in fp32") == remarks
