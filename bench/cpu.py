"""Times detfuse beside its CPU peers, on the zoo's detectors and the workloads.

It checks every answer. BUILD/bench gets the tables in cpu.md, each kernel's share of its limit in
kernels.md, and a plot.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import cpu_tables
import processes
from contender import LAYOUTS, OPENVINO, ORT, input_files
from limits import Kernel, Peaks
from race import Failure, Race, Track
from workloads import WORKLOADS
from zoo import OFFLINE, ZOO

SETS = {"The zoo": list(ZOO), "The workloads": list(WORKLOADS)}
# For OpenVINO and PyTorch. ONNX Runtime has no such switch.
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def cpu_info(key: str) -> str:
    found = re.findall(rf"^{key}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return str(found[0]) if found else ""


def ort_is_wider(options: argparse.Namespace) -> bool:
    return options.isa == "avx2" and "avx512f" in cpu_info("flags").split()


def folder_of(name: str, options: argparse.Namespace) -> Path:
    """A model that is nowhere yet is made. Its inputs' folder comes last, and marks it as whole."""
    places: list[Path] = [it / name for it in [*options.models, options.build / "models"]]
    for folder in places:
        if (folder / "inputs").is_dir():
            return folder
    print(f"{name}: making it in {folder}", file=sys.stderr)
    script = Path(__file__).with_name("zoo.py" if name in ZOO else "workloads.py")
    subprocess.run(processes.python(script, name, folder), stdout=sys.stderr, check=True)
    (partial := folder / "partial").mkdir(exist_ok=True)
    for file in list(folder.glob("*.npy")):
        file.rename(partial / file.name)
    partial.rename(folder / "inputs")
    return folder


def measure(folder: Path, options: argparse.Namespace, peaks: Peaks) -> Race:
    peers = [ORT, OPENVINO, *(LAYOUTS if options.pytorch and folder.name in WORKLOADS else [])]
    rivals = [it for it in peers if it != ORT or not ort_is_wider(options)]
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | OFFLINE | (AVX2 if options.isa == "avx2" else {})
        env |= {"DETFUSE_CACHE_DIR": f"{scratch}/cache", "DETFUSE_ISA": options.isa}
        env["PYTHONPATH"] = str(options.build / "python")
        track = Track(folder, Path(scratch), options.threads, env)
        race = track.race(peers, rivals, options.seconds, options.starts)
        flags = [f"--input={name}={file}" for name, file in input_files(folder).items()]
        flags += ["--device=cpu", f"--isa={options.isa}", f"--threads={options.threads}"]
        command = [options.build / "detfuse", "bench", folder / "model.onnx", "--profile", "--json"]
        profile = json.loads(subprocess.check_output([*command, *flags], env=env))
    race.kernels = [Kernel.of(it, peaks) for it in profile["kernels"]]
    return race


def preamble(options: argparse.Namespace, peaks: Peaks) -> str:
    packages = ["onnxruntime", "openvino", *["torch"] * options.pytorch]
    lines = [
        f"{cpu_info('model name') or 'A CPU'}, {options.threads} threads, `--isa {options.isa}`, "
        f"with {', '.join(f'{it} {version(it)}' for it in packages)}. Times are in ms.",
        str(peaks),
    ]
    if ort_is_wider(options):
        lines.append(f"{ORT} cannot be held to AVX2, so the gains are over the other peers.")
    return "\n".join(lines)


def write(races: dict[str, Race], head: str, out: Path) -> str:
    sections = [head]
    for title, names in (SETS | {"Others": [*races.keys() - {*ZOO, *WORKLOADS}]}).items():
        if members := {name: race for name, race in races.items() if name in names}:
            sections.append(f"### {title}\n\n{cpu_tables.report(members)}")
    text = "\n\n".join(sections)
    out.mkdir(exist_ok=True)
    (out / "cpu.md").write_text(f"{text}\n", encoding="utf-8")
    kernels = cpu_tables.kernels_report(races)
    (out / "kernels.md").write_text(f"{head}\n\n{kernels}\n", encoding="utf-8")
    return text


def parse() -> argparse.Namespace:
    known = [*ZOO, *WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("build", type=Path, help="the folder of detfuse, fma_peak and python/")
    add("names", nargs="*", default=known, metavar="NAME", help=f"by default {', '.join(known)}")
    add(
        "--models",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="holds NAME/model.onnx and NAME/inputs/INPUT.npy; the rest are made in BUILD/models",
    )
    add("--threads", type=int, default=2)
    add("--isa", choices=["avx2", "avx512"], default="avx512", help="the widest that may be used")
    add("--seconds", type=float, default=10, help="for the rounds of each model")
    add("--starts", type=int, default=3, help="how many new processes time each start")
    add("--pytorch", action="store_true", help="PyTorch races on the workloads too")
    options = parser.parse_intermixed_args()
    if min(options.threads, options.starts) < 1:
        parser.error("--threads and --starts must be at least 1")
    for name in options.names:
        if name not in known and not any((it / name / "inputs").is_dir() for it in options.models):
            parser.error(f"there is no model {name!r}; there are {', '.join(known)}")
    return options


def main() -> None:
    options = parse()
    peaks = Peaks.measure(options.build, options.threads, options.isa)
    head, out = preamble(options, peaks), options.build / "bench"
    races: dict[str, Race] = {}
    faults = []
    for name in options.names:
        try:
            races[name] = race = measure(folder_of(name, options), options, peaks)
        except (Failure, subprocess.CalledProcessError) as failure:
            faults.append(f"{name}: {failure}")
            continue
        if not race.right():
            faults.append(f"{name}: detfuse's result is not {ORT}'s")
        print(f"{name}: {race.gain():.2f}x", file=sys.stderr)
        text = write(races, head, out)  # So that an interrupted run keeps its figures.
    if races:
        cpu_tables.plot(races, out / "cpu.png")
        print(f"{text}\n\nThese tables, each kernel's figures and a plot are in {out}.")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
