"""Input past a stated limit is refused at once, and a damaged model never costs much."""

import os
import resource
import subprocess

import numpy as np
import pytest
from cli_harness import BUILD, HAS_LLVM, Case, detfuse, exported, model, node, noise

SANITIZED = "ASAN_OPTIONS" in os.environ  # Its shadow memory fits under no cap.


def refusal(file, *flags):
    return detfuse("opt", file, *flags, status=1).stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("%y = constant 0 : f32[1,1,1,1,1,1,1,1,1]", "rank 9 is past the limit of 8"),
        ("%y = expand(%x) {shape=[2147483648]}", "at most 2147483647"),
        ("%y = expand(%x) {shape=[1000000,1000000]}", "at most 68719476736"),
        ("%y = random 1 1 : f32[1000,1000,1000]", "past the limit of 1073741824 bytes"),
        (f"%y = expand(%x) {{shape=[{'(' * 300}1{')' * 300}]}}", "a simpler extent"),
        ("".join(f"%{i} = neg(%x)\n" for i in range(250_000)), "limit of 250000 nodes"),
    ],
    ids=["rank", "extent", "elements", "constants", "nesting", "nodes"],
)
def test_text(body, words, tmp_path):
    (file := tmp_path / "m.dfir").write_text(f"graph @g(%x: f32[1]) {{ {body} return %y }}")
    assert words in refusal(file)


def test_onnx_nodes(tmp_path):
    case = Case(tmp_path, model([node("Neg", "x")] * 250_001, {"x": noise(1)}), {})
    assert "limit of 250000 nodes" in refusal(case.model)


def test_file_size(tmp_path):
    with (file := tmp_path / "m.onnx").open("wb") as sparse:
        sparse.truncate((4 << 30) + 1)
    assert "past the limit of 4294967296 bytes" in refusal(file)


@pytest.mark.parametrize(
    "name", ["mask_head", "torchvision_pooler", "inverted_residual", "box_decode"]
)
def test_a_few_changed_bytes_give_a_result_or_a_refusal(name, tmp_path):
    def cap():
        if not SANITIZED:
            resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))

    path, inputs, _ = exported(f"{name}.dynamo")
    case, whole, statuses = Case(tmp_path, path, inputs), path.read_bytes(), set()
    words = [*case.inputs, "--output-dir", case.out, "--device", "cpu" if HAS_LLVM else "ref"]
    for seed in range(int(os.environ.get("DETFUSE_FUZZ_SEEDS", "40"))):
        rng, damaged = np.random.default_rng(seed), bytearray(whole)
        for at in rng.integers(len(whole), size=1 + seed % 3):
            damaged[at] = rng.integers(256) if seed % 2 else damaged[at] ^ 1 << rng.integers(8)
        (file := tmp_path / "damaged.onnx").write_bytes(damaged)
        command = [BUILD / "detfuse", "run", file, *words]
        done = subprocess.run(command, capture_output=True, timeout=20, preexec_fn=cap)
        assert done.returncode in (0, 1) and b"std::" not in done.stderr, (seed, done.stderr)
        statuses.add(done.returncode)
    assert 1 in statuses
