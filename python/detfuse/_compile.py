"""From a model file to a `Model`."""

import codecs
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from . import _native
from ._model import Model
from ._reports import InvalidError, progress

Path = str | os.PathLike[str]
Device = Literal["auto", "cuda", "cpu", "sim"]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]

# As the C interface numbers them.
DEVICES = {"auto": 0, "cuda": 1, "cpu": 2, "sim": 1}
PRECISIONS = {"fp32": 0, "tf32": 1, "fp16": 2, "bf16": 3}
ONNX, DFIR = 0, 1
ARTIFACT_START = b"\x89DFA"


def choose(option: str, word: str, numbers: Mapping[str, int]) -> int:
    if word not in numbers:
        raise InvalidError(f"{option} is {word!r}, but must be one of {', '.join(numbers)}")
    return numbers[word]


def compile(
    model: Path | bytes,
    *,
    device: Device = "auto",
    precision: Precision = "fp32",
    keep_fp32: str | Iterable[str] = (),
    arch: str | Iterable[str] = (),
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    pixels: str | Sequence[str] | None = None,
    inputs: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    disable: str | Iterable[str] = (),
    fuse: bool = True,
    native_edges: bool = False,
    threads: int = 0,
    tuning: Path | None = None,
    cache_dir: Path | None = None,
    dump_dir: Path | None = None,
) -> Model:
    """Compiles an ONNX or `.dfir` model, or loads an artifact. `model` is a path, or its bytes.

    The options mean what the command's flags do. `inputs` and `outputs` cut the model, as `--from`
    and `--to` do, and a `cache_dir` of "" turns the cache off. With `pixels`, such as
    "letterbox,bgr", the model takes 8-bit HWC frames in place of its image.
    """
    device_number = choose("device", device, DEVICES)
    precision_number = choose("precision", precision, PRECISIONS)
    archs, cut_from, cut_to, excluded, disabled, kept = (
        [names] if isinstance(names, str) else list(names)
        for names in (arch, inputs, outputs, exclude, disable, keep_fp32)
    )
    tuning, cache_dir, dump_dir = (
        None if path is None else os.fspath(path) for path in (tuning, cache_dir, dump_dir)
    )
    if isinstance(model, bytes):
        source = start = model
        text = model.removeprefix(codecs.BOM_UTF8).lstrip()
        kind = DFIR if text.startswith((b"dfir", b"weights", b"graph", b"//")) else ONNX
    else:
        source, kind = os.fsencode(model), None
        with open(model, "rb") as file:
            named_so = source.lower().endswith(b".dfa")
            start = ARTIFACT_START if named_so else file.read(len(ARTIFACT_START))

    if start.startswith(ARTIFACT_START):
        lists = archs, shapes, cut_from, cut_to, excluded, disabled, kept
        switches = pixels is not None, not fuse, native_edges
        if any([*lists, *switches, precision_number, tuning, dump_dir]):
            raise InvalidError(
                "an artifact is compiled already, so only `device`, `threads` and `cache_dir` apply"
            )
        plan = _native.Plan.load(source, kind is None, device_number, cache_dir)
        return Model(plan, threads, simulated=device == "sim")

    extents = [f"{name}={','.join(map(str, shape))}" for name, shape in (shapes or {}).items()]
    with progress("compiling the model"):
        words = pixels if pixels is None or isinstance(pixels, str) else ",".join(pixels)
        graph = _native.Graph.load(source, kind, extents, cut_from, cut_to, words)
        plan = graph.compile(
            device_number,
            precision_number,
            archs=",".join(archs) or ("sm_80" if device == "sim" else None),
            native_edges=native_edges,
            fuse=fuse,
            threads=threads,
            exclude=excluded,
            disable=disabled,
            tuning=tuning,
            cache_dir=cache_dir,
            dump_dir=dump_dir,
            keep_fp32=kept,
            clear=True,
        )
    return Model(plan, threads, simulated=device == "sim")
