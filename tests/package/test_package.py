"""The package as a user installs it, away from the build tree."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()
WHEELS = Path(sysconfig.get_path("purelib"))
CUDA_HEADERS = WHEELS / "nvidia/cu13/include"
HOSTS = ROOT / "examples/hosts"


def call(*words, env=None):
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    return folder


@pytest.fixture(scope="module")
def prefix(packages):
    call("tar", "xf", *packages.glob("*.tar.gz"), "-C", packages)
    return next(packages.glob("detfuse-*/bin")).parent.rename(packages / "moved")


@pytest.fixture(scope="module")
def gpu(prefix, tmp_path_factory):
    """The environment of a machine whose driver is the simulator."""
    folder = tmp_path_factory.mktemp("driver")
    # Under its own name too: a host that found a second copy would have two drivers.
    for name in ("libcuda.so", "libcuda.so.1", "libdetfuse_sim.so"):
        (folder / name).symlink_to(prefix / "lib/libdetfuse_sim.so")
    return {"LD_LIBRARY_PATH": str(folder), "DETFUSE_SIM_DEVICES": "80"}


def build_and_run_hosts(source, folder, gpu, *flags):
    driver = f"-DCUDA_DRIVER={gpu['LD_LIBRARY_PATH']}/libcuda.so"
    call("cmake", "-GNinja", source, "-B", folder, f"-DCUDA_HEADERS={CUDA_HEADERS}", driver, *flags)
    call("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    for host in ("jit", "capture"):
        assert call(folder / host, HOSTS / "blur.dfir", env=gpu) == "pooled 3.50\n"
    no_gpu = {"DETFUSE_CUDA_DRIVER": "none"}
    assert call(folder / "jit", HOSTS / "blur.dfir", env=no_gpu) == "pooled 3.50\n"
    for machine in (gpu, no_gpu):
        no_compiler = {"DETFUSE_NVRTC": "none", "DETFUSE_LLVM": "none"}
        assert call(folder / "ahead", env=machine | no_compiler) == "pooled 3.50\n"


def test_the_hosts_build_against_the_tarball(prefix, gpu, tmp_path):
    source = prefix / "share/doc/detfuse/examples/hosts"
    build_and_run_hosts(source, tmp_path, gpu, f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.skipif("DETFUSE_TEST_FETCH" not in os.environ, reason="builds detfuse a second time")
def test_the_hosts_build_against_a_git_url(gpu, tmp_path):
    nvrtc = f"-DDETFUSE_NVRTC={os.environ['DETFUSE_NVRTC']}"
    build_and_run_hosts(HOSTS, tmp_path, gpu, f"-DDETFUSE_GIT={ROOT.as_uri()}", nvrtc)


def test_nothing_looks_in_the_build_tree(prefix):
    for binary in [*prefix.glob("lib/*.so"), prefix / "bin/detfuse"]:
        assert str(BUILD) not in call("readelf", "-d", binary)
    for text in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert str(ROOT) not in text.read_text()


def test_the_deb_holds_the_same_files(packages, prefix, tmp_path):
    call("dpkg", "-x", *packages.glob("*.deb"), tmp_path)

    def files(top):
        return {file.relative_to(top) for file in top.rglob("*")}

    assert files(tmp_path / "usr") == files(prefix)


@pytest.mark.parametrize("library", ["libdetfuse.so", "libdetfuse_runtime.so"])
def test_only_the_headers_functions_are_exported(prefix, library):
    header = "".join(it.read_text() for it in sorted(prefix.glob("include/detfuse/*.h")))
    if "runtime" in library:
        header = header.split("In libdetfuse alone")[0]
    else:  # The Python package's own calls, whose header is not installed.
        header += (ROOT / "api/c/partition.h").read_text()

    listing = call("nm", "-D", "--defined-only", prefix / "lib" / library)
    exported = set(re.findall(r" [^A] ([^@\s]+)", listing))
    assert exported == set(re.findall(r"DETFUSE_API [^(#]*?(detfuse_\w+)\(", header))


def test_the_runtime_is_small_and_stands_alone(prefix):
    library = prefix / "lib/libdetfuse_runtime.so"
    assert library.stat().st_size < 2_000_000
    needed = set(re.findall(r"Shared library: \[(lib[^.]+)", call("readelf", "-d", library)))
    assert "libc" in needed and needed <= {"libc", "libm", "libgcc_s", "libstdc++"}


def test_pkg_config_links_a_host_that_holds_other_libraries(prefix, tmp_path):
    """They come first in the search for every symbol. ONNX Runtime holds a later Abseil."""
    env = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = call("pkgconf", "--cflags", "--libs", "detfuse", env=env).split()
    others = ["-Wl,--no-as-needed", "-l:libLLVM-15.so.1", "-l:libprotobuf.so.32"]
    call(
        "gcc",
        HOSTS / "jit.c",
        "-std=c99",
        "-Wextra",
        "-Werror",
        *others,
        *flags,
        "-o",
        tmp_path / "jit",
    )
    env = {"LD_LIBRARY_PATH": str(prefix / "lib"), "DETFUSE_CACHE_DIR": str(tmp_path)}
    env["LD_PRELOAD"] = str(next(WHEELS.glob("onnxruntime/capi/libonnxruntime.so.*")))
    for driver in ("none", str(prefix / "lib/libdetfuse_sim.so")):
        env |= {"DETFUSE_CUDA_DRIVER": driver, "DETFUSE_SIM_DEVICES": "80"}
        assert call(tmp_path / "jit", HOSTS / "blur.dfir", env=env) == "pooled 3.50\n"


def test_the_notices_hold_the_licence_of_llvm(prefix):
    notices = (prefix / "share/doc/detfuse/THIRD_PARTY_NOTICES.txt").read_text()
    assert "LLVM Exceptions" in notices and "was not found" not in notices


def test_a_build_names_all_the_system_packages_that_it_lacks(tmp_path):
    nothing = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    words = ["cmake", "-GNinja", ROOT, "-B", tmp_path, *nothing]
    said = " ".join(subprocess.run(words, capture_output=True, text=True).stderr.split())
    assert re.search("apt-get install libabsl-dev libdlpack-dev .*libprotozero-dev", said)
