"""One CPU peer in a process of its own: `peer.py PEER WORKLOAD FOLDER THREADS`.

It writes its results to FOLDER/PEER, and then answers each line of its input with a timing as JSON.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[], Any]


def onnxruntime(_: str, folder: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    inputs = {x.name: np.load(folder / f"{x.name}.npy") for x in session.get_inputs()}
    return lambda: session.run(None, inputs)


def openvino(_: str, folder: Path, threads: int) -> Run:
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.compile_model(folder / "model.onnx", "CPU", config)
    request = model.create_infer_request()
    inputs = {file.stem: np.load(file) for file in folder.glob("*.npy")}
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def pytorch(workload: str, threads: int, layout: str) -> Run:
    import torch
    from workloads import Workload

    torch.set_grad_enabled(False)
    torch.set_num_threads(threads)
    module, inputs = Workload.build(workload).deployed(getattr(torch, layout))
    return lambda: module(*inputs)


PEERS: dict[str, Callable[[str, Path, int], Run]] = {
    "ONNX Runtime": onnxruntime,
    "OpenVINO": openvino,
    "PyTorch": lambda name, _, threads: pytorch(name, threads, "contiguous_format"),
    "PyTorch, channels-last": lambda name, _, threads: pytorch(name, threads, "channels_last"),
}


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def median_ms(run: Run) -> float:
    """Of as many runs as fit in a second, as in `detfuse bench`."""
    run()
    samples: list[float] = []
    while sum(samples) < 1 and len(samples) < 200:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1000


def main(peer: str, workload: str, folder: Path, threads: int) -> None:
    python = peak_bytes()  # It and NumPy are not the peer's.
    run = PEERS[peer](workload, folder, threads)
    results = run()
    (folder / peer).mkdir(exist_ok=True)
    for i, y in enumerate(results if isinstance(results, tuple | list) else [results]):
        np.save(folder / peer / f"out{i}.npy", np.asarray(y))
    results = y = None
    print("{}", flush=True)
    for _ in sys.stdin:
        timing = {"median_ms": median_ms(run), "peak_bytes": peak_bytes() - python}
        print(json.dumps(timing), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
