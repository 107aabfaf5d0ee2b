"""--tune, tuning files, and the sm_90a target."""

import json
import shutil
import subprocess

import pytest
from cli_harness import BUILD, DEVICE, ROOT, Case, assert_close, detfuse, model, node, noise

SAMPLE = ROOT / "tests/samples/tuning-1/tuning.json"
HOPPER = ["--arch=sm_90a", "--precision=fp16"]
on_sim = pytest.mark.skipif(DEVICE != "sim", reason="imitates a Hopper")


@pytest.fixture
def head(tmp_path):
    nodes = [
        node("Conv", "x,w,b", "c", pads=[1, 1, 1, 1]),
        node("Relu", "c", "r"),
        node("Conv", "r,v"),
    ]
    weights = {"w": noise(64, 64, 3, 3) / 24, "b": noise(64), "v": noise(12, 64, 1, 1)}
    inputs = {"x": noise(1, 64, 9, 11)}
    return Case(tmp_path, model(nodes, inputs, weights), inputs)


def candidates(case, *flags):
    report = json.loads(detfuse("explain", case.model, "--json", *HOPPER, *flags).stdout)
    return [kernel["candidate"] for kernel in report["kernels"] if "candidate" in kernel]


def test_tune_checks_every_candidate_and_only_a_gpu_keeps_winners(head, tmp_path):
    path = tmp_path / "new/tuning.json"
    said = head.call("--precision=fp16", "--tune", "--tuning", path, "--check").stderr
    assert ("records no timing" if DEVICE == "sim" else f"kept in {path}") in said
    assert path.exists() == (DEVICE != "sim")


@on_sim
def test_the_released_sample_chooses_kernels_and_they_are_right(head):
    assert candidates(head, "--tuning", SAMPLE) == ["wgmma-128x64-turns", "mma-128x16"]
    assert candidates(head, "--tuning", SAMPLE) != candidates(head)
    tuned = head.run(*HOPPER, "--tuning", SAMPLE)["y"]
    assert_close(tuned, head.run(device="ref")["y"], 1e-2)


def test_a_file_as_an_editor_saves_it_gives_the_same_kernels(head, tmp_path):
    path = tmp_path / "tuning.json"
    path.write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert candidates(head, "--tuning", path) == candidates(head, "--tuning", SAMPLE)


@pytest.mark.parametrize(
    ("old", "new"), [('"arch": 90', '"arch": 80'), ('"kernel": "', '"kernel": "x')]
)
def test_winners_that_do_not_apply_are_passed_over(head, tmp_path, old, new):
    path = tmp_path / "tuning.json"
    path.write_text(SAMPLE.read_text().replace(old, new))
    assert candidates(head, "--tuning", path) == candidates(head)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "it has version 2"),
        ("detfuse-tuning", "other", "its format is not"),
        ('"arch": 90', '"arch": "ninety"', "it is damaged"),
        ("}", "", "it is damaged"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(head, tmp_path, old, new, words):
    path, text = tmp_path / "tuning.json", SAMPLE.read_text().replace(old, new)
    path.write_text(text)
    said = head.refusal("--tune", "--tuning", path)
    assert str(path) in said and words in said
    assert path.read_text() == text


def test_a_named_file_must_exist_unless_it_is_being_made(head, tmp_path):
    assert "missing.json" in head.refusal("--tuning", tmp_path / "missing.json")


def test_only_sm_90a_has_hopper_kernels(head, tmp_path):
    flags = ["--precision=fp16", "--arch=sm_90,sm_90a,sm_100a", "--all-candidates"]
    done = detfuse("compile", head.model, *flags, "-o", tmp_path / "k")
    assert all(f"({kind}-" in done.stdout for kind in ["wgmma", "chain", "mma"])
    assert "warning" not in done.stderr
    for target in ["sm_90", "sm_90a", "sm_100"]:
        ptx = "".join(file.read_text() for file in (tmp_path / "k").glob(f"*.{target}.ptx"))
        assert f".target {target}\n" in ptx
        for instruction in ["wgmma.mma_async", "cp.async.bulk.tensor"]:
            assert (instruction in ptx) == (target == "sm_90a")


@on_sim
def test_a_failed_check_on_record_falls_back_with_a_warning(head, tmp_path):
    env, flags = {"DETFUSE_CACHE_DIR": str(tmp_path)}, [*HOPPER, "--tuning", SAMPLE, "--check"]
    assert "warning" not in head.call(*flags, env=env).stderr
    [record] = (tmp_path / "checks").iterdir()
    record.write_text("failed: a reason")
    said = head.call(*flags, env=env).stderr
    assert "warning" in said and "falls back from conv_wgmma" in said and str(record) in said


@on_sim
@pytest.mark.skipif(not shutil.which("g++"), reason="builds a driver")
def test_on_a_gpu_winners_are_kept_and_later_commands_use_them(head, tmp_path):
    """The simulator under another name stands for the GPU, so the times are arbitrary."""
    source = (
        '#include <cstring>\nextern "C" int cuDeviceGetName(char* s) { strcpy(s, "X"); return 0; }'
    )
    link = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD},--no-as-needed", "-ldetfuse_sim"]
    driver = tmp_path / "driver.so"
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", *link, "-o", driver]
    subprocess.run(build, input=source, text=True, check=True)
    env, path = {"DETFUSE_CUDA_DRIVER": str(driver)}, tmp_path / "tuning.json"
    path.write_text(SAMPLE.read_text())
    flags = ["--precision=fp16", "--device=cuda", "--tuning", path, "--json"]

    timing = json.loads(detfuse("bench", head.model, "--tune", *flags, env=env).stdout)
    assert timing["median_ms"] > 0 and timing["cold_l2_ms"] > 0
    gpus = json.loads(path.read_text())["gpus"]
    ours = gpus.pop("X")
    assert gpus == json.loads(SAMPLE.read_text())["gpus"]
    kernels = json.loads(detfuse("explain", head.model, *flags, env=env).stdout)["kernels"]
    chosen = {kernel["shape"]: kernel["candidate"] for kernel in kernels if "shape" in kernel}
    assert chosen == {shape: winner["kernel"] for shape, winner in ours["winners"].items()}
    assert ours["arch"] == 80 and len(chosen) == 2
