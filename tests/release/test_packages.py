"""What `./dev package` made, tried where users have none of our tools. `./dev release` runs this.

The old machine is a Debian 11 root, which sees neither the checkout nor this machine's libraries.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import small_detector
from cli_harness import ROOT, assert_close

PACKAGES = ROOT / "build/packages"
PYTHONS = ["3.10", "3.14"]
NOTICES = ["Abseil", "CLI11", "DLPack", "GCC's C++ runtime", "JSON for Modern C++", "LLVM"]
NOTICES += ["nanobind", "ONNX Runtime's headers", "protozero", "xxHash", "zlib", "Zstandard"]
USE = """
import detfuse, detfuse.ort, numpy, sys
x = numpy.load("x.npy")
detfuse.compile("model.onnx", device="cpu").save("saved.dfa")
numpy.save("boxes.npy", detfuse.compile("saved.dfa")(x)["boxes"])
if sys.version_info >= (3, 11):  # As ONNX Runtime 1.24 needs.
    session = detfuse.ort.session("model.onnx")
    assert session.get_providers()[0] == "detfuse"
    (boxes,) = session.run(["boxes"], {"x": x})
    numpy.testing.assert_allclose(boxes, numpy.load("boxes.npy"), atol=1e-4)
try:
    detfuse.compile(b"graph")
    raise SystemExit("it took a text that is cut short")
except detfuse.InvalidError:
    pass
"""
OWN = {key: it for key, it in os.environ.items() if not key.startswith(("DETFUSE", "PYTHON"))}


def call(*words, cwd=None, env=OWN):
    done = subprocess.run(words, capture_output=True, text=True, cwd=cwd, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_detector(folder):
    (folder / "model.onnx").write_bytes(small_detector.detector().SerializeToString())
    np.save(folder / "x.npy", small_detector.busy()["x"])


def assert_boxes(file):
    assert_close(np.load(file), small_detector.expected(small_detector.busy())[1])


@pytest.fixture(scope="module")
def wheel():
    (found,) = PACKAGES.glob("detfuse-*-cp310-abi3-manylinux_2_28_x86_64.whl")
    return found


@pytest.fixture(scope="module")
def debian_11():
    root = ROOT / "build/bullseye"
    if not (root / "complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        call("debootstrap", "--variant=minbase", "--include=g++", "bullseye", root)
        (root / "complete").touch()
    return root


@pytest.fixture
def home(debian_11):
    shutil.rmtree(folder := debian_11 / "trial", ignore_errors=True)
    folder.mkdir()
    write_detector(folder)
    return folder


def inside(home, script):
    words = ["unshare", "--pid", "--fork", "--mount-proc", f"--root={home.parent}", "--wd=/trial"]
    return call(
        *words,
        "bash",
        "-ec",
        script,
        env={"PATH": "/usr/bin:/bin:/sbin:/usr/sbin", "HOME": "/trial"},
    )


def test_the_tarball_compiles_a_detector_and_its_runtime_runs_it(home):
    call("tar", "xf", *PACKAGES.glob("*.tar.gz"), "--strip-components=1", "-C", home)
    shutil.copy(ROOT / "tests/package/artifact_host.cc", home)
    inside(
        home,
        """bin/detfuse compile model.onnx --isa portable,avx2 -o out
        bin/detfuse run model.onnx --input x=x.npy --output-dir jit --check
        mkdir alone && cp -a lib/libdetfuse_runtime.so* alone && rm -r bin lib
        g++ -std=c++17 artifact_host.cc -Iinclude -Lalone -ldetfuse_runtime -Wl,-rpath,/trial/alone
        ./a.out out/model.dfa out x.npy""",
    )
    assert_boxes(home / "jit/boxes.npy")
    assert_boxes(home / "out/1.npy")
    assert (home / "alone/libdetfuse_runtime.so").stat().st_size < 2_000_000


def test_the_deb_installs(home):
    shutil.copy(*PACKAGES.glob("*.deb"), home)
    inside(
        home,
        "dpkg -i *.deb; detfuse run model.onnx --input x=x.npy --output-dir .; dpkg -P detfuse",
    )
    assert_boxes(home / "boxes.npy")


def test_no_binary_of_the_tarball_needs_more_than_glibc_2_28(tmp_path):
    call("tar", "xf", *PACKAGES.glob("*.tar.gz"), "--strip-components=1", "-C", tmp_path)
    for binary in [*tmp_path.glob("lib/*.so"), tmp_path / "bin/detfuse"]:
        headers = call("objdump", "-p", binary)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
        needed = set(re.findall(r"NEEDED +lib([^.]+)", headers))
        assert needed <= {"c", "dl", "m", "pthread", "rt", "gcc_s", "detfuse"}
        assert all(
            it.startswith("$ORIGIN")
            for path in re.findall(r"R(?:UN)?PATH +(.*)", headers)
            for it in path.split(":")
        )


@pytest.mark.parametrize("version", PYTHONS)
def test_the_wheel_runs_a_detector(wheel, home, version):
    """Debian 11's own Python is too old."""
    call(sys.executable, ROOT / "cmake/conda.py", home / "python", f"python={version}", "pip")
    pip = [home / "python/bin/python", "-m", "pip"]
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 27, 28)]
    call(
        *pip,
        "download",
        "--only-binary=:all:",
        *platforms,
        "-d",
        home / "wheels",
        wheel,
        "onnxruntime",
    )
    for own in home.glob("python/lib/libstdc++*"):  # It would hide that of the root.
        own.unlink()
    (home / "use.py").write_text(USE)
    inside(
        home,
        """python/bin/python -m pip install --no-index wheels/*
        python/bin/python use.py
        python/bin/detfuse run saved.dfa --input x=x.npy --output-dir out""",
    )
    assert_boxes(home / "boxes.npy")
    assert_boxes(home / "out/boxes.npy")


def test_torch_finds_the_back_end_in_the_installed_wheel(wheel, tmp_path):
    python = ROOT / ".venv-torch/bin/python"
    call(python, "-m", "pip", "install", "--no-deps", "--target", tmp_path, wheel)
    script = """
import torch
block = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.ReLU()).eval()
x = torch.randn(1, 8, 9, 9)
with torch.no_grad():
    got = torch.compile(block, backend="detfuse")(x)
    torch.testing.assert_close(got, block(x), atol=1e-4, rtol=0)
"""
    call(python, "-c", script, cwd=tmp_path, env=OWN | {"DETFUSE_CACHE_DIR": f"{tmp_path}/cache"})
    assert any((tmp_path / "cache").iterdir())


def test_each_package_has_the_notices(wheel):
    texts = [zipfile.ZipFile(wheel).read("detfuse/THIRD_PARTY_NOTICES.txt").decode()]
    texts += [call("tar", "xOf", *PACKAGES.glob("*.tar.gz"), "--wildcards", "*/THIRD_PARTY*")]
    for text in texts:
        assert all(f"= {name} =" in text for name in NOTICES) and "was not found" not in text


def test_pip_builds_the_committed_branch_from_a_git_url(tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "clean")
    call(tmp_path / "clean/bin/pip", "install", "onnxruntime", f"git+file://localhost{ROOT}")
    write_detector(tmp_path)
    call(tmp_path / "clean/bin/python", "-c", USE, cwd=tmp_path)
    assert_boxes(tmp_path / "boxes.npy")
