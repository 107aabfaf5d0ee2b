"""detfuse or one of its CPU peers, in a process of its own: `contender.py WHO FOLDER THREADS`.

It opens the model, runs it, and prints what that cost as a line of JSON. It then answers each line
of its input with another. "time" gets the ms of a run, and a path gets the results saved there.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[], Sequence[Any]]
TURN = 0.06  # Seconds.


def input_files(folder: Path) -> dict[str, Path]:
    return {file.stem: file for file in folder.glob("inputs/*.npy")}


def detfuse(folder: Path, inputs: dict[str, Any], threads: int, file: str = "model.onnx") -> Run:
    """Its results go to the same memory in each run, as the peers' do."""
    import detfuse

    model = detfuse.compile(folder / file, device="cpu", threads=threads)
    shapes = zip(model.output_shapes(inputs), model.outputs, strict=True)
    out = [np.empty(shape, port.dtype) for shape, port in shapes]
    return lambda: model.run(inputs, out)


def artifact(folder: Path, inputs: dict[str, Any], threads: int) -> Run:
    return detfuse(folder, inputs, threads, "model.dfa")


def onnxruntime(folder: Path, inputs: dict[str, Any], threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino(folder: Path, inputs: dict[str, Any], threads: int) -> Run:
    import openvino

    model = openvino.Core().read_model(folder / "model.onnx")
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def pytorch(workload: str, threads: int, layout: str) -> Run:
    import torch
    from workloads import Workload

    torch.set_grad_enabled(False)
    torch.set_num_threads(threads)
    module, inputs = Workload.build(workload).deployed(getattr(torch, layout))
    return lambda: y if isinstance(y := module(*inputs), tuple) else [y]


OURS, ARTIFACT, ORT, OPENVINO = "detfuse", "Artifact", "ONNX Runtime", "OpenVINO"
LAYOUTS = {"PyTorch": "contiguous_format", "PyTorch, channels-last": "channels_last"}
RUNTIMES: dict[str, Callable[[Path, dict[str, Any], int], Run]] = {
    OURS: detfuse,
    ARTIFACT: artifact,
    ORT: onnxruntime,
    OPENVINO: openvino,
}


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def take_turn(run: Run) -> float:
    """The first run refills the caches, so it counts only if it is longer than a turn."""
    first = seconds_of(run)
    samples = [first if first > TURN else seconds_of(run)]
    while sum(samples) < TURN:
        samples.append(seconds_of(run))
    return statistics.median(samples) * 1000


def answer(value: object) -> None:
    """A runtime's threads spin for a while after a run, which would slow the next contender."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            break
    print(json.dumps(value), flush=True)


def main(who: str, folder: Path, threads: int) -> None:
    python = peak_bytes()  # It and NumPy are not the contender's.
    inputs = {name: np.load(file) for name, file in input_files(folder).items()}
    start = time.perf_counter()
    if who in LAYOUTS:
        run = pytorch(folder.name, threads, LAYOUTS[who])
    else:
        run = RUNTIMES[who](folder, inputs, threads)
    start_ms = (time.perf_counter() - start) * 1000
    first_ms = start_ms + seconds_of(run) * 1000
    run()  # ONNX Runtime plans its memory after the first run.
    answer({"start_ms": start_ms, "first_ms": first_ms, "peak_bytes": peak_bytes() - python})
    for line in map(str.strip, sys.stdin):
        if line == "time":
            answer(take_turn(run))
        else:
            np.savez(line, *map(np.asarray, run()))
            answer(None)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in [*RUNTIMES, *LAYOUTS]:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
