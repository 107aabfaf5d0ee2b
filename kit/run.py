#!/usr/bin/env python3
"""Tests and times detfuse on this machine's GPU, and leaves one report."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parent
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
HOSTS = ["jit", "capture", "ahead"]
STEPS = ["doctor", *HOSTS, "tests", "bench", "detectors", "commands", "pytorch", "provider"]
STEPS += SANITIZERS
EXTRA_STEPS = ["detectors-compiled", "provider-bench"]  # Either may take the whole budget.
# Seconds for all the steps. The simulator is slower, and nobody pays for its time.
BUDGET = {"cuda": 465, "sim": 7200}
SHARES = {"bench": 0.75, "detectors-compiled": 1, "provider-bench": 1}  # Of the time left.


@dataclass
class Outcome:
    verdict: str
    output: str = ""
    seconds: float = 0

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def command_for(step: str, device: str) -> list[str]:
    detfuse, tests = str(KIT / "bin/detfuse"), [str(KIT / "bin/detfuse_tests"), "--gtest_brief=1"]
    if step in SANITIZERS:
        kernels = "--gtest_filter=All/Corpus*_sm80:Candidate/*:*Fallback*"
        return ["compute-sanitizer", "--tool", step, "--error-exitcode", "1", *tests, kernels]
    if step in HOSTS:
        return [str(KIT / "bin" / step), str(KIT / "examples/hosts/blur.dfir")]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    detectors = [sys.executable, str(KIT / "bench/whole.py"), "--device", device]
    on_any_device = [KIT / f"tests/pytorch/test_{it}.py" for it in ("rules", "ops", "detectors")]
    return {
        "doctor": [detfuse, "doctor"],
        "tests": tests,
        "bench": [sys.executable, str(KIT / "bench/gpu.py"), detfuse, "--device", device],
        "detectors": [*detectors, "--no-compile"],
        "detectors-compiled": detectors,
        "commands": [*pytest, str(KIT / "tests/cli")],
        "provider": [*pytest, str(KIT / "tests/provider/test_on_gpu.py")],
        "provider-bench": [sys.executable, str(KIT / "bench/provider.py"), "--device", device],
        "pytorch": [*pytest, *map(str, on_any_device)],
    }[step]


def environment(device: str, cache: str) -> dict[str, str]:
    wheels = [Path(folder, "nvidia/cu13/lib/libnvrtc.so.13") for folder in sys.path]
    return {
        "DETFUSE_NVRTC": next((str(library) for library in wheels if library.exists()), ""),
        **os.environ,
        "PATH": os.environ["PATH"] + ":/usr/local/cuda/bin",
        "DETFUSE_BUILD": str(KIT / "bin"),
        "DETFUSE_CACHE_DIR": cache,
        "DETFUSE_TEST_DEVICE": device,
        "PYTHONPATH": str(KIT / "python"),
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def run_process(command: list[str], env: dict[str, str], seconds: float) -> Outcome:
    process = subprocess.Popen(
        command,
        env=env,
        errors="replace",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=max(seconds, 0))[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return Outcome("FAILED: out of time", process.communicate()[0])
    status = process.returncode
    return Outcome("passed" if status == 0 else f"FAILED: exit status {status}", output)


def run_host(command: list[str], device: str, env: dict[str, str], seconds: float) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        if device == "sim":
            Path(folder, "libcuda.so.1").symlink_to(KIT / "bin/libdetfuse_sim.so")
            env = env | {"LD_LIBRARY_PATH": folder, "DETFUSE_SIM_DEVICES": "90"}
        outcome = run_process(command, env, seconds)
    if not outcome.failed and "pooled 3.50" not in outcome.output:
        outcome.verdict = "FAILED: a wrong result"
    return outcome


def run_step(step: str, device: str, env: dict[str, str], seconds: float) -> Outcome:
    if step in ["pytorch", "provider-bench", *SANITIZERS] and device == "sim":
        return Outcome("not run: it needs a GPU")
    command = command_for(step, device)
    if not shutil.which(command[0], path=env["PATH"]):
        return Outcome(f"FAILED: {command[0]} was not found")
    if step in HOSTS:
        return run_host(command, device, env, seconds)
    # The C++ tests spend their time in NVRTC, so several processes share them.
    cores = len(os.sched_getaffinity(0))
    shards = min(max(cores // 2, 1), 8) if step in ["tests", *SANITIZERS] else 1
    start = time.monotonic()

    def run_shard(index: int) -> Outcome:
        shard = {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": str(index)}
        return run_process(command, env | shard, seconds)

    with ThreadPoolExecutor(shards) as pool:
        outcomes = list(pool.map(run_shard, range(shards)))
    output = "".join(outcome.output for outcome in outcomes)
    verdict = max(outcomes, key=lambda outcome: outcome.failed).verdict
    if step in SANITIZERS and "Device not supported" in output:  # As under gVisor.
        verdict = "not run: compute-sanitizer cannot attach to this GPU"
    return Outcome(verdict, output, time.monotonic() - start)


def report(device: str, outcomes: dict[str, Outcome]) -> str:
    where = "a GPU" if device == "cuda" else "the simulator: a rehearsal, with no GPU times"
    lines = [f"# detfuse on {where}", "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {step} | {it.verdict} | {it.seconds:.0f} |" for step, it in outcomes.items()]
    for step, it in outcomes.items():
        if it.output:
            lines += ["", f"## {step}", "", *("    " + line for line in it.output.splitlines())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=BUDGET, default="cuda")
    parser.add_argument("--step", choices=STEPS + EXTRA_STEPS, action="append")
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    options = parser.parse_args()
    deadline = time.monotonic() + BUDGET[options.device]
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory() as cache:
        env = environment(options.device, cache)
        for step in options.step or STEPS:
            # No step may take all that is left, so a hang spares the others.
            seconds = (deadline - time.monotonic()) * SHARES.get(step, 0.5)
            outcomes[step] = run_step(step, options.device, env, seconds)
            print(f"{step}: {outcomes[step].verdict}", flush=True)
            options.report.write_text(report(options.device, outcomes), encoding="utf-8")
    print(f"The report is {options.report}")
    sys.exit(any(outcome.failed for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
