"""--tune, tuning files, and the sm_90a target."""

import json
import os
import subprocess
import sys
import tarfile
import time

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


def posing_as_a_gpu(arch, **more):
    """The simulator under another name takes a GPU's branches. Its times are arbitrary."""
    driver = {"DETFUSE_CUDA_DRIVER": str(BUILD / "libdetfuse_sim.so")}
    return driver | {"DETFUSE_SIM_NAME": "X", "DETFUSE_SIM_DEVICES": str(arch)} | more


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def cost_model(path):
    command = [sys.executable, ROOT / "bench/cost_model.py", path]
    return subprocess.run(command, capture_output=True, text=True)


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
        ('"arch": 90', '"arch": 9e99', "no architecture 9e+99"),
        ('"arch": 90', '"arch": 4294967386', "no architecture"),
        ('"arch": 90', '"arch": 90.5', "no architecture 90.5"),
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
    [record] = (tmp_path / "checks").glob("*.txt")
    record.write_text("failed: a reason")
    said = head.call(*flags, env=env).stderr
    assert "warning" in said and "falls back from conv_wgmma" in said and str(record) in said


@on_sim
def test_on_a_gpu_winners_are_kept_and_later_commands_use_them(head, tmp_path):
    env, path = posing_as_a_gpu(80), tmp_path / "tuning.json"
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


@on_sim
def test_a_kernel_that_faults_ends_one_tuning_and_is_left_out_of_the_next(head, tmp_path):
    env = posing_as_a_gpu(90, DETFUSE_SIM_FAULT="m64n64k16", DETFUSE_CACHE_DIR=str(tmp_path))
    log = tmp_path / "log.jsonl"
    flags = ["--precision=fp16", "--disable=chain", "--tune", "--shortlist=1", "--check"]
    flags.append(f"--candidate-log={log}")
    said = head.refusal(*flags, device="cuda", env=env)
    launched, failed = lines_of(log)[-2:]
    assert (launched["event"], failed["event"]) == ("launch", "fail")
    assert launched["candidate"].startswith("wgmma-") and launched["candidate"] in said
    assert "ILLEGAL_ADDRESS" in failed["error"]

    said = head.call(*flags, device="cuda", env=env).stderr
    assert "failed an earlier check" in said
    passed = {(it["shape"], it["candidate"][:4]) for it in lines_of(log) if it["event"] == "pass"}
    assert (launched["shape"], "mma-") in passed and (launched["shape"], "wgmm") not in passed


@on_sim
@pytest.mark.parametrize("hangs", [True, False])
def test_a_kill_leaves_a_verdict_only_on_a_kernel_that_hung(head, tmp_path, hangs):
    env = posing_as_a_gpu(90, DETFUSE_CACHE_DIR=str(tmp_path))
    (log := tmp_path / "log.jsonl").touch()
    flags = ["--precision=fp16", "--disable=chain", "--tune", "--shortlist=1"]
    command = [BUILD / "detfuse", "bench", head.model, "--device=cuda", f"--candidate-log={log}"]
    hanging = os.environ | env | {"DETFUSE_SIM_HANG": "m64n64k16"}
    with subprocess.Popen([*command, *flags], env=hanging) as process:
        while process.poll() is None and not (
            list(tmp_path.glob("checks/*.txt")) if hangs else log.read_text()
        ):
            time.sleep(0.05)
        time.sleep(0.1)
        process.kill()
    assert lines_of(log)[-1]["event"] == "launch"
    assert ("an earlier check" in head.call(*flags, device="cuda", env=env).stderr) == hangs


@on_sim
def test_the_log_has_each_candidate_and_tells_how_good_the_cost_model_is(head, tmp_path):
    def tune(count):
        log, tuning = tmp_path / f"{count}.jsonl", tmp_path / f"{count}.json"
        flags = ["--tune", f"--shortlist={count}", f"--candidate-log={log}", f"--tuning={tuning}"]
        head.call("--precision=fp16", *flags, device="cuda", env=posing_as_a_gpu(80))
        return log, json.loads(tuning.read_text())["gpus"]["X"]["winners"]

    assert [it["event"] for it in lines_of(tune(1)[0])] == ["launch", "pass"] * 2
    log, winners = tune(0)
    lines, rows = lines_of(log), cost_model(log).stdout.splitlines()
    assert [it["candidate"] for it in lines[::2]] == [it["candidate"] for it in lines[1::2]]
    assert len(lines) > 2 * 2 * 4, "more than the usual four for each conv"
    for shape, winner in winners.items():
        timed = [it for it in lines[1::2] if it["shape"] == shape]
        choice = min(timed, key=lambda it: it["predicted_us"])
        best = min(timed, key=lambda it: it["measured_us"])
        assert best["candidate"] == winner["kernel"]
        [row] = [it for it in rows if shape in it]
        ratio = choice["measured_us"] / best["measured_us"]
        assert row.startswith(f"| {ratio:.2f}x | {choice['candidate']} |")


def test_the_cost_model_is_judged_from_an_archive_with_failures_and_a_cut_line(tmp_path):
    def line(shape, candidate, predicted, **outcome):
        named = {"version": 1, "gpu": "G", "shape": shape, "candidate": candidate}
        return json.dumps(named | {"predicted_us": predicted} | outcome) + "\r\n"

    text = line("a", "a1", 1, measured_us=30) + line("a", "a2", 2, measured_us=20)
    text += line("b", "b1", 1, measured_us=10)
    text += line("a | b", "chain", 1.5, measured_us=60)
    text += line("c", "c1", 1) + line("c", "c2", 2, measured_us=5)
    (log := tmp_path / "candidates.jsonl").write_text(text + '{"version": 1, "gp')
    with tarfile.open(archive := tmp_path / "kit.tar.gz", "w:gz") as file:
        file.add(log, "bench/candidates.jsonl")
    said = cost_model(archive).stdout
    assert said == cost_model(log).stdout
    assert "| 1.50x | a1 | 1.0 | 30.0 | a2 | 20.0 | 2 |" in said
    assert "| 2.00x | chain | 1.5 | 60.0 | a2 + b1 | 30.0 | 3 |" in said
    assert "| - | c1 | 1.0 | failed | c2 | 5.0 | 2 |" in said
    assert "1 of 4 shapes" in said and "1.44 times" in said and "For 1 its choice failed" in said

    for text, words in [("[]\n", "line 1 is not"), (line("a", "a1", 1), "holds no time")]:
        log.write_text(text)
        assert (done := cost_model(log)).returncode == 1 and words in done.stderr


def test_a_log_that_cannot_be_written_is_named(head, tmp_path):
    log = tmp_path / "missing/log.jsonl"
    assert str(log) in head.refusal("--tune", f"--candidate-log={log}")
