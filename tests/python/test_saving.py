"""What a compiled model writes spares the files that it came from, and is as private as they."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import detfuse

SAMPLES = Path(__file__).parents[1] / "samples/dfir-1"
RELU = b"graph @g(%x: f32[4]) { %y = relu(%x) return %y }"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    Path("m.dfir").write_bytes(RELU)
    yield
    os.umask(umask)


def modes(*paths):
    return {os.stat(it).st_mode & 0o777 for it in paths}


def test_save_spares_the_model_and_its_weights():
    folder = Path(shutil.copytree(SAMPLES, "samples"))
    model = detfuse.compile(folder / "fused.dfir", arch="sm_80")
    os.link(folder / "fused.dfir", "linked.dfa")
    for path in [folder / "fused.dfir", Path("linked.dfa"), folder / "fused.dfir.safetensors"]:
        before = path.read_bytes()
        with pytest.raises(detfuse.InvalidError, match="would overwrite the input"):
            model.save(path)
        assert path.read_bytes() == before


def test_an_artifact_that_another_model_was_loaded_from_may_be_replaced():
    detfuse.compile(RELU, arch="sm_80").save("m.dfa")
    stale = detfuse.compile("m.dfa", device="sim")
    detfuse.compile(RELU, arch="sm_75").save("m.dfa")
    assert "sm_80" in stale.explain() and "sm_75" in detfuse.compile("m.dfa").explain()


def test_a_dump_spares_the_model_in_it():
    detfuse.compile(RELU, device="cpu", dump_dir="dump")
    with pytest.raises(detfuse.InvalidError, match="would overwrite the input"):
        detfuse.compile("dump/00-input.dfir", device="cpu", dump_dir="dump")


def test_each_models_artifact_and_kernels_are_as_readable_as_it():
    for bits in [0o600, 0o644]:
        os.chmod("m.dfir", bits)
        detfuse.compile("m.dfir", arch="sm_80", cache_dir=f"{bits}").save(f"{bits}.dfa")
        assert modes(f"{bits}.dfa", *Path(f"{bits}").iterdir()) == {bits}


def test_the_kernels_of_a_model_from_memory_are_private():
    detfuse.compile(RELU, arch="sm_80", cache_dir="cache").save("m.dfa")
    assert modes(*Path("cache").iterdir()) == {0o600} and modes("m.dfa") == {0o644}


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_model_for_the_cpu_is_saved_and_needs_no_llvm_again(as_bytes, monkeypatch):
    inputs = [np.load(SAMPLES / f"{name}.npy") for name in ("image", "boxes", "batch")]
    model = detfuse.compile(SAMPLES / "written.dfir", device="cpu")
    model.save("m.dfa")
    monkeypatch.setenv("DETFUSE_LLVM", "none")
    loaded = detfuse.compile(Path("m.dfa").read_bytes() if as_bytes else "m.dfa", threads=1)
    assert all(map(np.array_equal, loaded(*inputs), model(*inputs)))
    loaded.save("again.dfa")
    assert Path("again.dfa").read_bytes() == Path("m.dfa").read_bytes()
