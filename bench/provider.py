"""Times torchvision's detectors, exported whole, on ONNX Runtime with and without detfuse.

Prints a Markdown table, after checking that the two find the same detections.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime
from detectors import detect, detector, export, picture, unmatched
from whole import SIZES as DETECTORS
from whole import take_turns

import detfuse.ort

# Each model resizes its image. Mask R-CNN then pastes every mask into one of this size.
SIZES = [(400, 600), (480, 640), (800, 1333)]


def open_session(who: str, model: Path, options: argparse.Namespace) -> Any:
    """On a GPU detfuse takes fp16, and the peer its own default, which is tf32."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    on_gpu = options.device == "cuda"
    if who == "detfuse":
        settings.enable_profiling, settings.profile_file_prefix = True, str(model.with_suffix(""))
        precision = "fp16" if on_gpu else "fp32"
        choices = {"precision": precision, "disable": options.disable}
        return detfuse.ort.session(model, options.device, settings, **choices)
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    return onnxruntime.InferenceSession(model, settings, providers=[provider])


def require_compiled(name: str, session: Any) -> None:
    """Or else ONNX Runtime's own time would pass for detfuse's. This ends the session's profile."""
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [it["args"] for it in events if it["name"].endswith("kernel_time")]
    left = {it["op_name"] for it in nodes if it["provider"] != "detfuse"}
    heavy = sorted(it for it in left if "Conv" in it or "Gemm" in it or it == "RoiAlign")
    if heavy or not any(it["provider"] == "detfuse" for it in nodes):
        sys.exit(f"{name}: detfuse left {', '.join(heavy) or 'everything'} to ONNX Runtime")


def measure(name: str, folder: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    model = export(detector(name, options.pretrained), folder / "model.onnx", options.pretrained)
    sessions, opening = {}, []
    for who in ("detfuse", "peer"):
        start = time.perf_counter()
        sessions[who] = open_session(who, model, options)
        opening.append(f"{time.perf_counter() - start:.1f}")
    detect(sessions["detfuse"], picture(*SIZES[0], options.pretrained))
    require_compiled(name, sessions["detfuse"])
    for height, width in options.size or SIZES:
        image = picture(height, width, options.pretrained)
        runs = {who: functools.partial(detect, it, image) for who, it in sessions.items()}
        count = len((wanted := runs["peer"]())["boxes"])
        tolerance, allowed = (1e-3, count // 25) if options.device == "cpu" else (5e-2, count // 2)
        if (strays := unmatched(runs["detfuse"](), wanted, tolerance)) > allowed:
            sys.exit(f"{name}: {strays} of detfuse's {count} detections differ")
        times = take_turns(runs, options.rounds)
        cells = [f"`{name}`", f"{height}x{width}", *(f"{it * 1e3:.1f}" for it in times.values())]
        gain = times["peer"] / times["detfuse"]
        yield [*cells, f"{gain:.2f}x", " / ".join(opening), f"{strays} of {count}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=list(DETECTORS), help="torchvision's names")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, nargs=2, action="append", metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--disable", action="append", metavar="RULE")
    parser.add_argument("--pretrained", action="store_true", help="fetch the backbones' weights")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.device == "cuda" and onnxruntime.get_device() != "GPU":
        sys.exit("the peer needs the package onnxruntime-gpu")
    where = f"{options.device}, {options.threads} threads"
    print(f"ONNX Runtime {onnxruntime.__version__} on {where}. Times are in ms.\n")
    heads = ["Detector", "Image", "With detfuse", "Without", "Gain", "Session, s", "Unmatched"]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for name in options.detectors:
        with tempfile.TemporaryDirectory() as folder:
            for cells in measure(name, Path(folder), options):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
