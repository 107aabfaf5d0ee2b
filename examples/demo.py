"""Compiles the trained DETR for this CPU, draws what it finds, and races it against ONNX Runtime.

`./dev demo` runs this with the packages of requirements.txt. The first run downloads 167 MB of
weights from Hugging Face.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image, ImageTransform

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
DETR = Path(os.path.relpath(Path(__file__).parent / "detr"))
sys.path.insert(0, str(DETR))

import onnxruntime  # noqa: E402
import photos  # noqa: E402

PHOTO = "skimage/data/coffee.png"
CREDIT = "The photograph is by Rachel Michetti (CC0), and comes with scikit-image."
SIDE = 640  # The photograph's long side is scaled to this.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # What `imagenet` stands for.
OUTPUTS = ("boxes", "scores", "labels")
TOLERANCE = 2e-3  # For a score, and for a box's side as a share of the image.
ROUNDS, MOST_THREADS, MOST_BOXES, KERNELS_SHOWN = 3, 4, 10, 5


def call(*words: object, shown: bool = True) -> str:
    """Returns what the command printed. If it fails, its own message is the demo's last."""
    command = [str(it) for it in words]
    if shown:
        print("$", shlex.join(command).replace(f"{Path.cwd()}/", ""), flush=True)
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    except OSError as error:
        sys.exit(f"Could not run {command[0]}: {error.strerror}.")
    if done.returncode < 0:
        sys.exit(f"{command[0]} was ended by signal {-done.returncode}.")
    return done.stdout if done.returncode == 0 else sys.exit(done.returncode)


def prepare(photo: Image.Image) -> NDArray[np.float32]:
    """The float image for ONNX Runtime. The artifact makes its own from the 8-bit pixels."""
    ratio = SIDE / max(photo.size)
    width, height = (max(round(side * ratio), 1) for side in photo.size)
    whole = ImageTransform.ExtentTransform((0, 0, *photo.size))  # `resize` would antialias.
    planes = [
        band.convert("F").transform((width, height), whole, resample=Image.Resampling.BILINEAR)
        for band in photo.split()
    ]
    image = (np.stack([np.asarray(it) for it in planes], -1) / 255 - MEAN) / STD
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)


def race(
    bench: list[object], model: Path, image: NDArray[np.float32]
) -> tuple[float, float, int, list[NDArray[Any]]]:
    """detfuse's milliseconds, ONNX Runtime's, the threads of each, and ONNX Runtime's outputs."""
    report = json.loads(call(*bench))
    threads = int(re.findall(r"(\d+) thread", report["measures"])[0])  # A quota may allow fewer.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    outputs = session.run(OUTPUTS, {"image": image})

    def time_onnx_runtime() -> float:
        """As `bench` does: one run to warm up, then the median of a second's runs."""
        samples: list[float] = []
        session.run(OUTPUTS, {"image": image})
        while sum(samples) < 1000 and len(samples) < 200:
            start = time.perf_counter()
            session.run(OUTPUTS, {"image": image})
            samples.append((time.perf_counter() - start) * 1000)
        return median(samples)

    # They take turns, so that a busy spell of the machine slows both.
    ours, theirs = [report["median_ms"]], [time_onnx_runtime()]
    for _ in range(ROUNDS - 1):
        ours.append(json.loads(call(*bench, shown=False))["median_ms"])
        theirs.append(time_onnx_runtime())
    return median(ours), median(theirs), threads, outputs


def difference(ours: list[NDArray[Any]], theirs: list[NDArray[Any]]) -> float:
    """The largest in any box or score. It is infinite if a box that counts has another label."""
    (boxes, scores, labels), (their_boxes, their_scores, their_labels) = ours, theirs
    if ((labels != their_labels) & (their_scores >= photos.THRESHOLD)).any():
        return np.inf
    return float(np.maximum(abs(boxes - their_boxes).max(), abs(scores - their_scores).max()))


def print_boxes(lines: list[str], drawn: Path) -> None:
    print(f"\nBoxes: {len(lines)} with a score of {photos.THRESHOLD} or more, drawn in {drawn}")
    for line in lines[:MOST_BOXES]:
        print(f"  {line}")
    if len(lines) > MOST_BOXES:
        print(f"  and {len(lines) - MOST_BOXES} more")


def print_kernels(model: Path, plan: dict[str, Any], page: Path) -> None:
    nodes, kernels = len(onnx.load(model).graph.node), plan["kernels"]
    print(f"\nKernels: {nodes} ONNX nodes became {len(kernels)} {plan['arch']} kernels, such as")
    fused = Counter(f"{it['kind']}: {', '.join(it['ops'])}" for it in kernels if len(it["ops"]) > 1)
    for kernel, count in list(fused.items())[:KERNELS_SHOWN]:
        print(f"{count:4} x {kernel}")
    print(f"  All of them, and why no more was fused, are in {page}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detfuse", help="the command")
    parser.add_argument("folder", type=Path, help="for the model, the artifact and the results")
    parser.add_argument("photo", type=Path, nargs="?", help="a photograph of your own")
    args = parser.parse_args()
    detfuse, folder = args.detfuse, args.folder
    photo = photos.read(args.photo or Path(str(distribution("scikit-image").locate_file(PHOTO))))
    image = prepare(photo)

    model, artifact = folder / "detr.onnx", folder / "compiled/model.dfa"
    frame, page, drawn = folder / "photo.npy", folder / "kernels.html", folder / "boxes.png"
    if not model.exists() or not (folder / "labels.txt").exists():
        call(sys.executable, DETR / "export.py", folder)
    np.save(frame, np.asarray(photo)[None])
    source = [model, "--device", "cpu", "--pixels", f"letterbox={SIDE},multiple=1,imagenet"]
    given = ["--input", f"image={frame}"]
    call(detfuse, "compile", *source, "-o", artifact.parent)
    call(detfuse, "run", artifact, *given, "--output-dir", folder)
    call(detfuse, "explain", *source, *given, f"--html={page}")
    plan = json.loads(call(detfuse, "explain", artifact, "--json"))
    threads = min(len(os.sched_getaffinity(0)), MOST_THREADS)
    bench = [detfuse, "bench", artifact, *given, "--threads", threads, "--json"]
    ours, theirs, threads, expected = race(bench, model, image)

    found = [np.load(folder / f"{name}.npy") for name in OUTPUTS]
    print_boxes(photos.draw(photo, (folder / "labels.txt").read_text().splitlines(), found), drawn)
    photo.save(drawn)
    if not args.photo:
        print(f"  {CREDIT}")
    print_kernels(model, plan, page)

    height, width = image.shape[2:]
    print(f"\nTime: one image at {width}x{height}, on {threads} thread{'s' * (threads > 1)}")
    print(f"  ONNX Runtime {theirs:7.1f} ms, from an image that is already scaled and normalised")
    print(f"  detfuse      {ours:7.1f} ms, from the photograph's 8-bit pixels")
    off = difference(found, expected)
    if not off <= TOLERANCE:
        sys.exit(f"The results differ from ONNX Runtime's by {off:.1e}; {TOLERANCE} is allowed.")
    print(f"  Both give the same boxes, labels and scores, to within {off:.1e}.")
    print(
        f"\ndetfuse is {theirs / ours:.2f} times as fast as ONNX Runtime {onnxruntime.__version__}."
    )


if __name__ == "__main__":
    main()
