"""Times torchvision's detectors, exported whole, on ONNX Runtime with and without detfuse.

Prints a Markdown table, after checking that the two find the same detections.
"""

import argparse
import functools
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
from detectors import detect, detector, export, picture, unmatched
from whole import SIZES, take_turns

import detfuse.ort


def open_session(who: str, model: Path, options: argparse.Namespace) -> Any:
    """On a GPU detfuse takes fp16, and the peer its own default, which is tf32."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    on_gpu = options.device == "cuda"
    if who == "detfuse":
        precision = "fp16" if on_gpu else "fp32"
        return detfuse.ort.session(model, options.device, settings, precision=precision)
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    return onnxruntime.InferenceSession(model, settings, providers=[provider])


def measure(name: str, folder: Path, options: argparse.Namespace) -> list[str]:
    model = export(detector(name, options.pretrained), folder / "model.onnx", options.pretrained)
    image = picture(*SIZES.get(name, (480, 640)), options.pretrained)
    runs, opening = {}, {}
    for who in ("detfuse", "peer"):
        start = time.perf_counter()
        runs[who] = functools.partial(detect, open_session(who, model, options), image)
        opening[who] = time.perf_counter() - start
    count = len((wanted := runs["peer"]())["boxes"])
    tolerance, allowed = (1e-3, count // 25) if options.device == "cpu" else (5e-2, count // 2)
    if (strays := unmatched(runs["detfuse"](), wanted, tolerance)) > allowed:
        sys.exit(f"{name}: {strays} of detfuse's {count} detections differ")
    times = take_turns(runs, options.rounds)
    cells = [f"{seconds * 1e3:.1f}" for seconds in times.values()]
    cells += [f"{times['peer'] / times['detfuse']:.2f}x"]
    cells += [" / ".join(f"{seconds:.1f}" for seconds in opening.values())]
    return [f"`{name}`", *cells, f"{strays} of {count}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=list(SIZES), help="torchvision's names")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pretrained", action="store_true", help="fetch the backbones' weights")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.device == "cuda" and onnxruntime.get_device() != "GPU":
        sys.exit("the peer needs the package onnxruntime-gpu")
    where = f"{options.device}, {options.threads} threads"
    print(f"ONNX Runtime {onnxruntime.__version__} on {where}. Times are in ms.\n")
    heads = ["Detector", "With detfuse", "Without", "Gain", "Session, s", "Unmatched"]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for name in options.detectors:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(name, Path(folder), options))} |", flush=True)


if __name__ == "__main__":
    main()
