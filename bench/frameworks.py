"""Times models of other frameworks on the CPU, eager and optimized, at the sizes that they deploy.

It runs the cases whose framework is installed, prints a Markdown table, and fails if a result
differs, too little is compiled or a target is missed.
"""

import argparse
import copy
import functools
import importlib.util
import io
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import framework_models as models
import torch
from detectors import picture, unmatched
from markdown import table
from whole import Run, seconds, take_turns

import detfuse.torch

LEAST_SHARE = 0.95
LARGE = 800, 1333


@dataclass
class Case:
    name: str
    target: float  # The least gain over eager.
    model: Any
    fast: Any
    run: Callable[[Any], Any]
    agree: Callable[[Any, Any], bool]  # Of detfuse's result and eager's.
    rivals: dict[str, Run] = field(default_factory=dict)  # It must be ahead of these.


def close(got: Any, wanted: Any) -> bool:
    return bool((got - wanted).abs().max() <= 1e-4 * wanted.abs().max())


def same_detections(got: Any, wanted: Any) -> bool:
    count = len(wanted["boxes"])
    return count > 0 and unmatched(got, wanted, 1e-3) <= count // 20


def exported(network: Any, image: torch.Tensor, threads: int) -> dict[str, Run]:
    """With the head's settings and the simplifier that ultralytics' own export has."""
    import onnx
    import onnxruntime
    import onnxslim
    import openvino

    network, file = copy.deepcopy(network), io.BytesIO()
    network.model[-1].export, network.model[-1].format = True, "onnx"
    torch.onnx.export(network, (image,), file, input_names=["image"], dynamo=False)
    data = onnxslim.slim(onnx.load_from_string(file.getvalue())).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    core, inputs = openvino.Core(), {"image": image.numpy()}
    request = core.compile_model(core.read_model(data), "CPU", config).create_infer_request()
    return {
        "ONNX Runtime": lambda: session.run(None, inputs),
        "OpenVINO": lambda: request.infer(inputs, share_inputs=True, share_outputs=True),
    }


def yolo(threads: int) -> Iterator[Case]:
    network, image = models.yolo().model.fuse(verbose=False), picture(640, 640, True)[None]
    fast, rivals = detfuse.torch.optimize(network), exported(network, image, threads)
    yield Case("YOLO11n, 640x640", 1.8, network, fast, lambda it: it(image)[0], close, rivals)


def predict(threads: int) -> Iterator[Case]:
    plain, fast = models.yolo(), models.yolo()
    fast.model = detfuse.torch.optimize(fast.model)
    pixels = (picture(480, 640, True) * 255).byte().flip(0).permute(1, 2, 0).contiguous().numpy()

    def run(wrapper: Any) -> Any:
        results = wrapper.predict(pixels, device="cpu", verbose=False)
        torch.set_num_threads(threads)  # Its first call sets a count of its own.
        return models.yolo_boxes(results)

    yield Case("`YOLO.predict`, 480x640", 1.5, plain, fast, run, same_detections)


def nncf(threads: int) -> Iterator[Case]:
    model, image = models.nncf_mask_rcnn(LARGE, True), picture(*LARGE, True)[None]
    fast = detfuse.torch.optimize(model)

    def agree(got: Any, wanted: Any) -> bool:
        """Quantisers magnify rounding, so the measure is what a little noise does to eager."""
        (noisy,) = model(image * (1 + 1e-6 * torch.randn_like(image)))
        apart = [(it["scores"] - wanted["scores"]).abs().mean() for it in (got, noisy)]
        return bool(apart[0] <= max(1e-4, 3 * apart[1]))

    yield Case("NNCF Mask R-CNN, 800x1333", 3, model, fast, lambda it: it(image)[0], agree)
    blank = torch.full_like(image, 0.5)
    model.roi_heads.score_thresh = min(float(model(blank)[0]["scores"].max()) + 0.1, 1)

    def none(*results: Any) -> bool:
        return not any(len(it["boxes"]) for it in results)

    yield Case("The same, with no detection", 3, model, fast, lambda it: it(blank)[0], none)


def torchscript(threads: int) -> Iterator[Case]:
    model, image = models.scripted_inception(), picture(299, 299, True)[None] * 2 - 1
    fast = detfuse.torch.optimize(model)
    yield Case("TorchScript InceptionV3, 299x299", 2.5, model, fast, lambda it: it(image)[0], close)


def mmdet(name: str, title: str, threads: int) -> Iterator[Case]:
    model = models.mmdet(models.MMDET[name])
    run = functools.partial(models.mmdet_detections, image=picture(*LARGE, True))
    fast = detfuse.torch.optimize(model)
    yield Case(f"mmdet's {title}, 800x1333", 2, model, fast, run, same_detections)


def panoptic(threads: int) -> Iterator[Case]:
    model = models.detectron2(models.PANOPTIC)
    run = functools.partial(models.detectron2_detections, image=picture(*LARGE, True))
    fast = detfuse.torch.optimize(model)
    yield Case("detectron2's panoptic model, 800x1333", 2, model, fast, run, same_detections)


# Each with a package that shows its environment.
CASES: dict[str, tuple[str, Callable[[int], Iterator[Case]]]] = {
    "yolo": ("ultralytics", yolo),
    "predict": ("ultralytics", predict),
    "nncf": ("nncf", nncf),
    "torchscript": ("ultralytics", torchscript),
    "mask_rcnn": ("mmdet", functools.partial(mmdet, "mask_rcnn", "Mask R-CNN")),
    "dcn": ("mmdet", functools.partial(mmdet, "dcn", "Faster R-CNN with DCN")),
    "panoptic": ("detectron2", panoptic),
}
HEADS = ["Model", "Compiled", "detfuse", "Eager", "Gain", "Target", "First call, s", "Over rivals"]


def measure(case: Case, rounds: int, faults: list[str]) -> list[str]:
    runs: dict[str, Run] = {
        "detfuse": lambda: case.run(case.fast),
        "eager": lambda: case.run(case.model),
        **case.rivals,
    }
    first = seconds(runs["detfuse"])
    if not case.agree(runs["detfuse"](), runs["eager"]()):
        faults.append(f"{case.name}: its result differs from eager's")
    times = take_turns(runs, rounds)
    gains = {who: it / times["detfuse"] for who, it in times.items()}
    wrapped = case.fast.model if hasattr(case.fast, "predictor") else case.fast
    share = detfuse.torch.explain(wrapped).share or 0
    if share < LEAST_SHARE:
        faults.append(f"{case.name}: too little is compiled")
    for who, least in {"eager": case.target, **dict.fromkeys(case.rivals, 1)}.items():
        faults += [f"{case.name}: its gain over {who} is under {least}"] * (gains[who] < least)
    return [
        case.name,
        f"{share:.1%}",
        *(f"{times[it] * 1e3:,.1f}" for it in ("detfuse", "eager")),
        f"{gains['eager']:.2f}x",
        f"{case.target}x",
        f"{first:.1f}",
        ", ".join(f"{who} {gains[who]:.2f}x" for who in case.rivals),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    warnings.filterwarnings("ignore", "(?!detfuse)")
    rows, faults = [], list[str]()
    for package, cases in (CASES[it] for it in options.cases or CASES):
        with torch.no_grad():
            for case in cases(options.threads) if importlib.util.find_spec(package) else ():
                torch.set_num_threads(options.threads)
                rows.append(measure(case, options.rounds, faults))
    if rows:
        print(f"PyTorch {torch.__version__}, {options.threads} threads. Times are in ms.\n")
        print(table(HEADS, rows), end="\n\n")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
