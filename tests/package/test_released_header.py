"""C hosts that were built against the header of release 0.1, on this build's libraries."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()
RELEASE = ROOT / "tests/samples/c-0.1"
HEADER = re.sub(r"/\*.*?\*/", "", (RELEASE / "detfuse/detfuse.h").read_text(), flags=re.S)
GPU = {"DETFUSE_CUDA_DRIVER": str(BUILD / "libdetfuse_sim.so"), "DETFUSE_SIM_DEVICES": "80"}


def call(*words, env=None):
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(program, headers, library, *sources):
    flags = [f"-I{headers}", f"-I{program.parent}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}"]
    call("gcc", *sources, *flags, f"-l{library}", "-o", program)
    assert f"[lib{library}.so.1]" in call("readelf", "-d", program)
    return program


@pytest.mark.parametrize("machine", [GPU, {"DETFUSE_CUDA_DRIVER": "none"}], ids=["gpu", "cpu"])
def test_a_host_that_compiles_gives_its_result(tmp_path, machine):
    host = build(tmp_path / "jit", RELEASE, "detfuse", RELEASE / "jit.c")
    assert call(host, RELEASE / "blur.dfir", env=machine) == "pooled 3.50\n"


def test_a_host_of_the_runtime_library_gives_its_result(tmp_path):
    flags = ["--arch=sm_80", "--embed=blur", "-o", tmp_path]
    call(BUILD / "detfuse", "compile", RELEASE / "blur.dfir", *flags)
    sources = [RELEASE / "ahead.c", tmp_path / "blur.c"]
    host = build(tmp_path / "ahead", RELEASE, "detfuse_runtime", *sources)
    assert call(host, env=GPU | {"DETFUSE_NVRTC": "none"}) == "pooled 3.50\n"


def test_every_function_constant_and_field_is_where_it_was(tmp_path):
    """Only an options struct may grow. The prototypes must agree with today's, and link."""
    facts = re.findall(r"\b(DETFUSE_\w+) = \d", HEADER) + ["DETFUSE_MAX_RANK"]
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.S):
        body = re.sub(r"\(\*(\w+)\)\(.*?\);", r" \1;", body, flags=re.S)
        for field in re.findall(r"(\w+)(?:\[\w+\])?[,;]", body):
            facts += [f"offsetof({name}, {field})", f"sizeof((({name}*)0)->{field})"]
        facts += [] if name.endswith("_options") else [f"sizeof({name})"]
    functions = re.findall(r"^(DETFUSE_API [^(]*?(detfuse_\w+)\(.*?;)", HEADER, re.S | re.M)
    assert len(facts) > 100 and len(functions) > 30

    lines = ["#include <detfuse/detfuse.h>", "#include <stdio.h>"]
    lines += [f"{prototype} void* use_{name} = {name};" for prototype, name in functions]
    lines += ["int main(void) {", *(f'printf("{it} %d\\n", (int){it});' for it in facts), "}"]
    source = tmp_path / "facts.c"
    source.write_text("\n".join(lines))
    then, now = (
        call(build(tmp_path / "facts", headers, "detfuse", source)).splitlines()
        for headers in (RELEASE, ROOT / "api/include")
    )
    assert now == then
