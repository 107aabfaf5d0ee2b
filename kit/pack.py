"""Packs the GPU kit: `pack.py BUILD FOLDER`. The folder runs from anywhere, with no build tree."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BINARIES = ["detfuse", "detfuse_tests", "libdetfuse_sim.so"]
MODULES = ["markers.py", "report.py", "steps.py", "suites.py"]  # Of `run`.
HOSTS = ["jit", "capture", "ahead"]
FOLDERS = ["bench", "docs", "examples"]
FOLDERS += [f"tests/{name}" for name in ("cli", "exports", "provider", "pytorch", "samples")]
PYTHONS = ["3.11", "3.12", "3.13"]
MAX_BYTES = 50 << 20
RPATH = "$ORIGIN/../lib:$ORIGIN/../python/detfuse/lib"
# Every machine has these, and its driver may need its own.
SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def libraries_of(binary: Path) -> set[Path]:
    listing = subprocess.check_output(["ldd", binary], text=True)
    return {
        Path(path)
        for name, path in re.findall(r"(\S+) => (.+) \(", listing)
        if not SYSTEM.match(name)
    }


def build_hosts(build: Path, scratch: Path) -> list[Path]:
    """Builds the examples against an installed package. The simulator stands in for libcuda."""
    headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
    driver = scratch / "libcuda.so"
    driver.symlink_to(scratch / "lib/libdetfuse_sim.so")
    found = [
        f"-DCMAKE_PREFIX_PATH={scratch}",
        f"-DCUDA_HEADERS={headers}",
        f"-DCUDA_DRIVER={driver}",
    ]
    for words in (
        ["--install", str(build), "--prefix", str(scratch)],
        ["-GNinja", str(ROOT / "examples/hosts"), "-B", str(scratch / "hosts"), *found],
        ["--build", str(scratch / "hosts")],
    ):
        subprocess.run(["cmake", *words], check=True, stdout=subprocess.DEVNULL)
    return [scratch / "hosts" / name for name in HOSTS]


def pack_python(build: Path, folder: Path, scratch: Path) -> None:
    """The package without LLVM or its own command, and nanobind's runtime for each Python."""
    install = ["cmake", "--install", str(build), "--component", "python", "--strip", "--prefix"]
    subprocess.run([*install, folder], check=True, stdout=subprocess.DEVNULL)
    (folder / "detfuse/lib/libdetfuse_llvm.so").unlink(missing_ok=True)
    shutil.rmtree(folder / "detfuse/bin")
    runtime = f"nanobind-backend=={importlib.metadata.version('nanobind-backend')}"
    for version in PYTHONS:
        flags = ["-q", "--only-binary=:all:", f"--python-version={version}", f"--dest={scratch}"]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, runtime], check=True)
    for wheel in scratch.glob("*.whl"):
        shutil.unpack_archive(wheel, folder, "zip")


def pack(build: Path, kit: Path, scratch: Path) -> int:
    """Returns the kit's size in bytes."""
    if (kit / "bin/detfuse_tests").exists():  # An earlier kit. Its reports stay.
        for folder in ["bin", "lib", "python", *FOLDERS]:
            shutil.rmtree(kit / folder, ignore_errors=True)
    binaries = [build / name for name in BINARIES] + build_hosts(build, scratch)
    libraries = {file.name: file for binary in binaries for file in libraries_of(binary)}
    for name in ("libdetfuse_sim.so", "libdetfuse.so.1"):  # The Python package has the second.
        libraries.pop(name)
    for folder, files in (("bin", binaries), ("lib", list(libraries.values()))):
        (kit / folder).mkdir(parents=True)
        for file in files:
            copy = shutil.copy(file, kit / folder)
            subprocess.run(["strip", "--strip-unneeded", copy], check=True)
            subprocess.run(["patchelf", "--set-rpath", RPATH, copy], check=True)
    real_driver = ["--replace-needed", "libdetfuse_sim.so", "libcuda.so.1"]
    subprocess.run(["patchelf", *real_driver, kit / "bin/capture"], check=True)
    pack_python(build, kit / "python", scratch)
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, kit / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for module in MODULES:
        shutil.copy(ROOT / "kit" / module, kit)
    Path(shutil.copy(ROOT / "kit/run.py", kit / "run")).chmod(0o755)
    return sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        size = pack(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
    print(f"{sys.argv[2]} holds {size / (1 << 20):.1f} MiB. Call its ./run on a GPU machine")
    if size > MAX_BYTES:
        sys.exit(f"That is past the limit of {MAX_BYTES >> 20} MiB")
