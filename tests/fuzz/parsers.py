"""Runs libFuzzer on each reader of files, from our own seeds. `./dev parsers` builds it first."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build/parsers"
LONGEST = 1 << 16
COMMAND = ROOT / "build/detfuse"
SMALL = """graph @g(%x: f16[n,32,h,w] channels_last) {
  %w = random 1 0.1 : f16[8,32,1,1]  %0 = conv(%x, %w)  %y = softmax(%0) {axes=[1]}  return %y }"""


def texts():
    for file in [*ROOT.glob("tests/lit/*.dfir"), *ROOT.glob("examples/**/*.dfir")]:
        for part in re.split(r"//--- .*\n", file.read_text()):
            if "graph @" in part:
                yield re.sub(r" *//.*\n", "", part).encode()


def models():
    """The small exports, and one node of each kind that the tests of the operators build."""
    yield from (it.read_bytes() for it in ROOT.glob("tests/exports/data/*.onnx"))
    tests = [ROOT / "tests/cli/test_onnx_ops.py", "-k", "not sim and not cpu"]
    run = [sys.executable, "-m", "pytest", "-q", *tests, f"--basetemp={WORK}/ops"]
    subprocess.run(
        run,
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"DETFUSE_BUILD": str(COMMAND.parent), "DETFUSE_TEST_DEVICE": "ref"},
    )
    for file in WORK.glob("ops/*/model.onnx"):
        yield onnx.load(file).SerializeToString()


def arrays():
    for dtype in ["<f4", ">f2", "<i8", ">i4", "i1", "u1", "?"]:
        for shape in [(), (0, 3), (2, 3), (1, 2, 2, 2)]:
            np.save(file := WORK / "seed.npy", np.asarray(np.ones(shape, dtype), order="F"))
            yield file.read_bytes()


def artifacts():
    """With their GPU kernels cut to a byte each, so that mutations land in the plan."""
    (small := WORK / "small.dfir").write_text(SMALL)
    blur, counts = ROOT / "examples/hosts/blur.dfir", ROOT / "tests/samples/dfa-2/model.dfir"
    seeds = [(blur, "sm_80"), (small, "sm_90a"), (small, "avx2"), (counts, "portable,sm_75")]
    for model, arch in seeds:
        words = [COMMAND, "compile", model, "--precision=fp16", "--arch", arch, "-o", WORK / arch]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
        data = (WORK / arch / "model.dfa").read_bytes()
        for kernel in [*WORK.glob(f"{arch}/*.ptx"), *WORK.glob(f"{arch}/*.cubin")]:
            data = data.replace(counted(kernel.read_bytes()), counted(b"k"))
        assert len(data) <= LONGEST, "libFuzzer would cut it short"
        yield data


def counted(data):
    number, digits = 2 * len(data), []
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number]) + data


def samples(pattern):
    return lambda: (it.read_bytes() for it in ROOT.glob(f"tests/samples/{pattern}"))


SEEDS = {
    "dfir": texts,
    "onnx": models,
    "npy": arrays,
    "dfa": artifacts,
    "tuning": samples("*/tuning.json"),
    "safetensors": samples("*/*.safetensors"),
}


def fuzz(name, minutes):
    corpus = WORK / name
    corpus.mkdir(parents=True, exist_ok=True)
    for i, seed in enumerate(SEEDS[name]()):
        (corpus / f"seed-{i}").write_bytes(seed)
    limits = [f"-max_total_time={minutes * 60:.0f}", "-timeout=20", "-rss_limit_mb=8192"]
    with (WORK / f"{name}.log").open("w+", errors="replace") as log:
        status = subprocess.call(
            [
                ROOT / "build-sanitize/fuzz_parsers",
                corpus,
                *limits,
                f"-max_len={LONGEST}",
                f"-artifact_prefix={corpus}-",
            ],
            env=os.environ | {"DETFUSE_FUZZ_FORMAT": name},
            stderr=log,
        )
        log.seek(0)
        print(
            f"{name}: {log.readlines()[-1].strip() if status == 0 else f'FAILED; see {log.name}'}",
            flush=True,
        )
    return status == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", choices=SEEDS, help="all by default")
    parser.add_argument("--minutes", type=float, default=15, help="for each")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda name: fuzz(name, options.minutes), options.format or SEEDS))
    sys.exit(not all(passed))
