"""Artifacts: the same answers with no compiler, and a named cause for each that cannot be used."""

import json
import shutil

import numpy as np
import pytest
from cli_harness import DEVICE, ROOT, Case, assert_close, detfuse, noise, small_conv

SAMPLE = ROOT / "tests/samples/dfir-1"
NO_COMPILER = {"DETFUSE_NVRTC": "none", "DETFUSE_LLVM": "none"}


def compiled(source, folder, *flags):
    detfuse("compile", source, "--arch=sm_75,sm_90a", "-o", folder, *flags)
    return folder / "model.dfa"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("source"), *small_conv()).model


@pytest.fixture(scope="module")
def artifact(source, tmp_path_factory):
    return compiled(source, tmp_path_factory.mktemp("artifact"), "--precision=fp16")


@pytest.mark.parametrize("size", [(6, 7), (19, 3), (1, 1)])
def test_runs_at_any_size_with_no_compiler(source, artifact, tmp_path, size):
    inputs = {"x": noise(1, 8, *size)}
    expected = Case(tmp_path, source, inputs).run(device="ref")["y"]
    assert_close(Case(tmp_path, artifact, inputs).run(env=NO_COMPILER)["y"], expected, 1e-2)


def test_the_sample_of_version_1_gives_its_results(tmp_path):
    inputs = {name: np.load(SAMPLE / f"{name}.npy") for name in ("image", "boxes", "batch")}
    results = Case(tmp_path, ROOT / "tests/samples/dfa-1/model.dfa", inputs).run(env=NO_COMPILER)
    for name in ("masks", "crops"):
        assert_close(results[name], np.load(SAMPLE / f"{name}.npy"), 1e-2)


@pytest.mark.parametrize("shift", [-9, 0, 9])
@pytest.mark.parametrize(
    "file, device", [("2/model", DEVICE), ("4/mixed", DEVICE), ("4/mixed", "cpu")]
)
def test_the_samples_with_counts_give_their_results(file, device, shift, tmp_path):
    inputs = {"scores": noise(20) + shift, "boxes": noise(20, 4)}
    case = Case(tmp_path, ROOT / f"tests/samples/dfa-{file}.dfa", inputs)
    kept = case.run(device=device, env=NO_COMPILER)
    assert_close(kept["kept"], inputs["boxes"][inputs["scores"] > 0.5][:8], 0)


@pytest.mark.parametrize("rois", [1, 20])
def test_the_sample_of_version_3_gives_its_results(rois, tmp_path):
    inputs, folder = {"x": noise(rois, 128, 4, 4)}, ROOT / "tests/samples/dfa-3"
    expected = Case(tmp_path, folder / "model.dfir", inputs).run(device="ref")["y"]
    got = Case(tmp_path, folder / "model.dfa", inputs).run(env=NO_COMPILER)["y"]
    assert_close(got, expected, 1e-2)


def test_a_gpu_may_be_named_in_place_of_its_architecture(source, tmp_path):
    detfuse("compile", source, "--arch=t4,Orin-NX,H100", "-o", tmp_path)
    assert "sm_75, sm_87, sm_90a" in detfuse("explain", tmp_path / "model.dfa").stderr
    said = detfuse("compile", source, "--arch=L4,RTX4090", "-o", tmp_path, status=1).stderr
    assert "L4 and RTX4090 are both sm_89" in said
    assert "T4, A100" in detfuse("explain", source, "--arch=T5", status=2).stderr


def test_the_same_input_gives_the_same_bytes(source, artifact, tmp_path):
    elsewhere = shutil.copy(source, tmp_path / "renamed.onnx")
    flags = ["--precision=fp16", "--arch=sm_75,sm_90a", "--threads=1", "-o", tmp_path]
    detfuse("compile", elsewhere, *flags, env={"DETFUSE_CACHE_DIR": str(tmp_path / "cold")})
    assert (tmp_path / "model.dfa").read_bytes() == artifact.read_bytes()


def test_explain_gives_what_it_gave_for_the_model(source, artifact):
    def kernels(*words, **options):
        return json.loads(detfuse("explain", *words, "--arch=sm_75", "--json", **options).stdout)

    stored = kernels(artifact, env=NO_COMPILER)
    assert stored["kernels"] == kernels(source, "--precision=fp16")["kernels"]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


DAMAGE = {
    "empty": (lambda data: b"", "cut short"),
    "in the header": (lambda data: data[:20], "cut short"),
    "half": (lambda data: data[: len(data) // 2], "cut short"),
    "a byte short": (lambda data: data[:-1], "cut short"),
    "a byte long": (lambda data: data + b"\0", "altered"),
    "magic": (lambda data: flip(data, 1), "altered"),
    "version": (lambda data: flip(data, 12), "altered"),
    "size": (lambda data: flip(data, 19), "altered"),
    "checksum": (lambda data: flip(data, 25), "altered"),
    "payload": (lambda data: flip(data, len(data) // 2), "altered"),
    "text mode": (lambda data: data.replace(b"\r\n", b"\n"), "text mode"),
    "newer": (lambda data: data[:8] + b"\5" + data[9:], "version 5, which is newer"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(artifact, tmp_path, damage):
    change, cause = DAMAGE[damage]
    path = tmp_path / "model.dfa"
    path.write_bytes(change(artifact.read_bytes()))
    assert cause in Case(tmp_path, path, small_conv()[1]).refusal()
    assert cause in detfuse("explain", path, status=1).stderr


def test_bench_times_it(tmp_path):
    proto, inputs = small_conv()
    case = Case(tmp_path, proto, inputs)
    words = [compiled(case.model, tmp_path / "out"), *case.inputs, "--device", DEVICE, "--json"]
    assert json.loads(detfuse("bench", *words, env=NO_COMPILER).stdout)["median_ms"] > 0


def test_it_holds_no_graph_for_the_cpu(artifact, tmp_path):
    assert "artifact" in Case(tmp_path, artifact, small_conv()[1]).refusal(device="ref")


def test_a_name_to_embed_must_be_an_identifier(source, tmp_path):
    words = ["--arch=sm_80", "--embed", "x; y", "-o", tmp_path / "out"]
    assert "not a C identifier" in detfuse("compile", source, *words, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_one_under_another_name_is_not_taken_for_a_damaged_onnx_file(artifact, tmp_path):
    renamed = shutil.copy(artifact, tmp_path / "model.bin")
    assert "should end in .dfa" in detfuse("explain", renamed, status=1).stderr
