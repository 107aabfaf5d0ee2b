"""The command loses no file of the user's, and shows none to other users."""

import os
import shutil
import stat
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli_harness import BUILD, DEVICE, detfuse, model, node, noise, small_conv

RUN = f"run m.onnx --input=x=x.npy --device={DEVICE} --output-dir=out"
# Each command, and one of the files that it writes.
WRITERS = {
    "run": (RUN, "out/y.npy"),
    "opt": ("opt m.onnx -o out/m.dfir", "out/m.dfir"),
    "opt's weights": ("opt m.onnx -o out/m.dfir", "out/m.dfir.safetensors"),
    "compile": ("compile m.onnx --arch=sm_80 -o out", "out/model.dfa"),
    "html": ("explain m.onnx --arch=sm_80 --html=out/m.html", "out/m.html"),
    "dot": ("explain m.onnx --arch=sm_80 --dot=out/m.dot", "out/m.dot"),
    "reduce": ("reduce m.onnx --input=x=x.npy --test=true -o out/r.dfir", "out/r.dfir"),
    "log": (f"{RUN} --tune --exclude=stem --candidate-log=out/log", "out/log"),
}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="gives files to another user")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    proto, inputs = small_conv()
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    os.chmod("w.bin", 0o644)
    np.save("x.npy", inputs["x"])
    os.mkdir("out")
    yield
    os.umask(umask)


def call(line, **options):
    return detfuse(*line.split(), **options)


def snapshot():
    return {it: it.is_file() and it.read_bytes() for it in Path().rglob("*")}


def refusal(line):
    """What a command says that must fail and change nothing. Root gives up writing anywhere."""
    before = snapshot()
    humble = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    words = [*humble, BUILD / "detfuse", *line.split()]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 1 and snapshot() == before, done.stderr
    return done.stderr


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("source", ["m.onnx", "w.bin"])
@pytest.mark.parametrize("writer", WRITERS)
def test_no_output_replaces_the_model_by_any_name(writer, source, link):
    line, output = WRITERS[writer]
    link(Path(source).absolute(), output)
    assert f"would overwrite the input {source}" in refusal(line)


def test_nor_an_input_a_tuning_file_weights_or_an_artifact():
    shutil.copy("x.npy", "out/y.npy")
    Path("t.json").write_text('{"format": "detfuse-tuning", "version": 1, "gpus": {}}')
    call("opt m.onnx --passes=none -o a.dfir")
    shutil.copy("a.dfir", "b.dfir")
    call("compile m.onnx --arch=sm_80 -o built")
    os.symlink("model.dfa", "built/y.npy")
    for line in [
        RUN.replace("x.npy", "out/../out/y.npy") + " --dump-dir=dump",
        "opt m.onnx -o ./m.onnx",
        "opt b.dfir -o a.dfir",
        "explain m.onnx --arch=sm_80 --tuning=t.json --html=t.json",
        "run built/model.dfa --input=x=x.npy --device=sim --output-dir=built",
    ]:
        assert "would overwrite the input" in refusal(line)


def test_two_outputs_cannot_share_a_file():
    assert "same file" in refusal("explain m.onnx --arch=sm_80 --html=a --dot=out/../a")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_protected_file_stays(writer):
    line, output = WRITERS[writer]
    Path(output).write_text("golden")
    os.chmod(output, 0o444)
    assert "Permission denied" in refusal(line)


@pytest.mark.parametrize("bits", [0o600, 0o664, 0o750])
def test_a_replaced_file_keeps_its_mode_and_the_links_to_it(bits):
    Path("kept.npy").touch()
    os.chmod("kept.npy", bits)
    os.symlink("../kept.npy", "out/y.npy")
    call(RUN)
    assert os.path.islink("out/y.npy") and np.load("kept.npy").any() and mode("kept.npy") == bits


@needs_root
def test_and_its_owner_and_group():
    Path("out/y.npy").touch()
    os.chown("out/y.npy", 1234, 5678)
    call(RUN)
    assert (os.stat("out/y.npy").st_uid, os.stat("out/y.npy").st_gid) == (1234, 5678)


def test_and_its_access_list():
    anyone = 0xFFFFFFFF  # The owner and one other user may write it, and the group nothing.
    entries = [(1, 6, anyone), (2, 6, 1234), (4, 0, anyone), (16, 6, anyone), (32, 0, anyone)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *it) for it in entries)
    Path("out/y.npy").touch()
    try:
        os.setxattr("out/y.npy", "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("this file system has no access lists")
    call(RUN)
    assert os.getxattr("out/y.npy", "system.posix_acl_access") == listed


def test_pipes_and_streams_are_refused_and_stay():
    os.mkfifo("out/y.npy")
    assert "not a regular file" in refusal(RUN)
    os.symlink("/proc/self/fd/1", "stdout")
    Path("log").write_text("earlier")
    with open("log", "a") as log:
        done = subprocess.run([BUILD / "detfuse", "opt", "m.onnx", "-o", "stdout"], stdout=log)
    assert done.returncode == 1 and Path("log").read_text() == "earlier"
    assert os.path.islink("stdout")


@pytest.mark.parametrize("writer", WRITERS)
def test_what_comes_of_private_weights_is_private(writer):
    os.chmod("w.bin", 0o600)
    call(WRITERS[writer][0])
    assert {mode(it) for it in Path("out").iterdir()} == {0o600}


@pytest.mark.parametrize("bits", [0o644, 0o640, 0o600])
def test_a_result_is_as_readable_as_its_input(bits):
    os.chmod("x.npy", bits)
    call(RUN)
    assert mode("out/y.npy") == bits


def test_dumps_are_private():
    call(f"{RUN} --dump-dir=asked")
    call(f"{RUN} --dump-dir=out")
    call(RUN, env={"DETFUSE_DUMP_DIR": "all"})
    os.remove("out/y.npy")
    made = [Path("asked"), *(it for top in ["asked", "out", "all"] for it in Path(top).rglob("*"))]
    assert len(made) > 30 and {mode(it) for it in made} == {0o600, 0o700}


@pytest.mark.parametrize("dumped_before", [False, True])
@pytest.mark.parametrize(
    "name", ["weights.safetensors", "01-backbone.dfir", "replay.sh", "plan.txt", "inputs/x.npy"]
)
def test_a_dump_spares_files_that_none_wrote_or_that_were_edited(name, dumped_before):
    if dumped_before:
        call(f"{RUN} --dump-dir=dump")
    os.makedirs("dump/inputs", exist_ok=True)
    Path("dump", name).write_text("mine")
    assert f"could overwrite dump/{name}" in refusal(f"{RUN} --dump-dir=dump")


def test_a_dump_spares_what_the_command_read_from_the_last():
    call(f"{RUN} --dump-dir=dump")
    again = RUN.replace("x.npy", "dump/inputs/x.npy")
    assert "would overwrite the input" in refusal(f"{again} --dump-dir=dump")


def test_a_dump_replaces_all_of_the_last_and_may_share_a_folder():
    call(f"{RUN} --dump-dir=out")
    for _ in range(2):
        call("compile m.onnx --arch=sm_80 -o out --dump-dir=out")
    assert not os.path.exists("out/inputs/x.npy") and os.path.exists("out/y.npy")


def test_weights_that_a_cut_does_not_read_are_spared():
    nodes = [node("Conv", "x,w", "c"), node("Conv", "c,v")]
    weights = {"w": noise(4, 4, 1, 1), "v": noise(4, 4, 1, 1)}
    proto = model(nodes, {"x": noise(1, 4, 2, 2)}, weights)
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(proto, "two.onnx", save_as_external_data=True, **apart)
    before = snapshot()
    assert "would overwrite the input v" in call("opt two.onnx --to c -o v", status=1).stderr
    assert snapshot() == before
