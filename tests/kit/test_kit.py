"""The packed kit works from another folder and reports honestly."""

import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    build = os.environ.get("DETFUSE_BUILD", ROOT / "build")
    for _ in range(2):  # The second replaces the first.
        subprocess.run([sys.executable, ROOT / "kit/pack.py", build, folder / "packed"], check=True)
    return (folder / "packed").rename(folder / "moved here")


def run(kit, folder, *words, env=None):
    command = [sys.executable, kit / "run", *words]
    done = subprocess.run(command, cwd=folder, env=os.environ | (env or {}), timeout=120)
    return done.returncode, (folder / "report.md").read_text()


def posing_as_the_driver(kit, folder, **more):
    (folder / "libcuda.so.1").symlink_to(kit / "bin/libdetfuse_sim.so")
    simulator = {"DETFUSE_SIM_NAME": "A renamed simulator", "DETFUSE_SIM_DEVICES": "90"}
    return {"LD_LIBRARY_PATH": str(folder), "DETFUSE_CACHE_DIR": str(folder)} | simulator | more


def test_brings_its_own_abseil(kit):
    for binary in ("detfuse", "detfuse_tests"):
        listing = subprocess.check_output(["ldd", kit / "bin" / binary], text=True).splitlines()
        needed = [line for line in listing if "absl" in line]
        assert needed and all(str(kit) in line for line in needed)


def test_runs_without_llvm(kit):
    said = subprocess.check_output([kit / "bin/detfuse", "doctor"], text=True)
    assert "compiling for the CPU needs LLVM" in said
    assert "LLVM" not in subprocess.check_output(["ldd", kit / "bin/detfuse"], text=True)


def test_brings_the_python_package_for_other_pythons(kit):
    model = kit / "examples/hosts/blur.dfir"
    use = f"import detfuse as d; print(d.__file__, d.compile('{model}', device='sim').explain())"
    env = os.environ | {"PYTHONPATH": str(kit / "python")}
    said = subprocess.check_output([sys.executable, "-c", use], env=env, text=True)
    assert said.startswith(str(kit)) and "roi_align" in said
    assert list(kit.glob("python/nanobind_backend/*312*.so"))


def test_a_rehearsal_says_what_it_is(kit, tmp_path):
    status, report = run(kit, tmp_path, "--device=sim", "--step=doctor", "--step=memcheck")
    assert status == 0
    assert "a test conv passed" in report and "no GPU times" in report
    assert "| memcheck | not run" in report


def test_an_installed_package_does_not_hide_one_of_its_modules(kit, tmp_path):
    (tmp_path / "markdown.py").touch()
    env = {"PYTHONPATH": str(tmp_path)}
    assert run(kit, tmp_path, "--device=sim", "--step=memcheck", env=env)[0] == 0


def test_runs_the_examples(kit, tmp_path):
    steps = [f"--step={host}" for host in ("jit", "capture", "ahead")]
    status, report = run(kit, tmp_path, "--device=sim", *steps)
    assert (status, report.count("pooled 3.50")) == (0, 3), report


def test_runs_the_provider(kit, tmp_path):
    status, report = run(kit, tmp_path, "--device=sim", "--step=provider")
    built = (kit / "python/detfuse/lib/libdetfuse_ort.so").exists()
    assert status == 0 and ("| provider | passed: 7 passed" in report) == built, report


def test_fails_without_a_gpu(kit, tmp_path):
    status, report = run(kit, tmp_path, "smoke", env={"DETFUSE_CUDA_DRIVER": "no-such-driver.so"})
    assert status == 1
    assert "| tests | FAILED: there is no GPU" in report and "no-such-driver.so" in report


def test_a_kernel_that_faults_is_named_and_the_other_steps_run(kit, tmp_path):
    env = posing_as_the_driver(kit, tmp_path, DETFUSE_SIM_FAULT="m64n32k16")  # The chain's alone.
    status, report = run(kit, tmp_path, "--step=wgmma", "--step=jit", env=env)
    assert status == 1 and "| wgmma | FAILED: 2 passed, 1 failed" in report, report
    assert "(chain-128x256): FAILED" in report and "ILLEGAL_ADDRESS" in report
    assert "| jit | passed" in report and "a rehearsal" in report


def test_a_run_that_is_stopped_leaves_its_two_files_and_prints_its_table_last(kit, tmp_path):
    env = os.environ | posing_as_the_driver(kit, tmp_path, DETFUSE_SIM_HANG="wgmma")
    out = tmp_path / "new/folder"
    command = [sys.executable, kit / "run", "smoke", "--out", out]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "doctor: passed\n"
        while "| doctor | passed" not in (out / "report.md").read_text():
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        said = process.stdout.read()
    assert process.returncode == 1 and said.endswith("| tests | not reached | 0 |\n")
    assert sorted(it.name for it in out.iterdir()) == ["detfuse-smoke.tar.gz", "report.md"]
    with tarfile.open(out / "detfuse-smoke.tar.gz") as archive:
        assert archive.extractfile("report.md").read() == (out / "report.md").read_bytes()
        assert b"a test conv passed" in archive.extractfile("doctor/output.log").read()
