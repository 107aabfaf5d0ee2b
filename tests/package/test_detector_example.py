"""examples/detector, built against an installation of which only the runtime library is left."""

import re
import subprocess

import numpy as np
import onnxruntime
import pytest
from cli_harness import BUILD, detfuse, model, needs_llvm, node, noise

pytestmark = needs_llvm
HEIGHT, WIDTH = 12, 18


def detector(with_nms):
    """With NMS, `boxes` is [found,4]. Without, it is [1,cells,4], as DETR's is."""
    lists = {"flat": [1, 7, -1], "zero": [0], "one": [1], "two": [2], "four": [4], "seven": [7]}
    lists |= {"first": 0, "third": 2}
    weights = {name: np.array(it, np.int64) for name, it in lists.items()}
    weights |= {"w": noise(7, 3, 3, 3), "iou": np.float32([0.3])}
    every = "all_" * with_nms
    nodes = [
        node("Conv", "image,w", "logits", strides=[3, 3]),
        node("Sigmoid", "logits", "shares"),
        node("Reshape", "shares,flat", "columns"),
        node("Transpose", "columns", "rows", perm=[0, 2, 1]),
        node("Slice", "rows,zero,four,two", f"{every}boxes"),
        node("Slice", "rows,four,seven,two", "classes"),
        node("ReduceMax", "classes", f"{every}scores", axes=[2], keepdims=0),
        node("ArgMax", "classes", f"{every}labels", axis=2, keepdims=0),
    ]
    outputs = ("labels", "boxes", "scores")  # The example must go by their names.
    if with_nms:
        nodes += [
            node("Unsqueeze", "all_scores,one", "one_class"),
            node("NonMaxSuppression", "all_boxes,one_class,seven,iou", "triples"),
            node("Gather", "triples,third", "kept", axis=1),
            *(node("Gather", f"all_{it},first", f"listed_{it}") for it in outputs),
            *(node("Gather", f"listed_{it},kept", it) for it in outputs),
        ]
    shapes = {"image": [1, 3, "height", "width"]}
    return model(nodes, {"image": noise(1, 3, 3, 3)}, weights, outputs=outputs, shapes=shapes)


@pytest.fixture(scope="module")
def detect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    prefix = folder / "installed"
    source = prefix / "share/doc/detfuse/examples/detector"
    for words in (
        ["--install", BUILD, "--prefix", prefix],
        ["-GNinja", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", folder],
    ):
        subprocess.run(["cmake", *words], check=True)
    for library in prefix.glob("lib/lib*"):
        if not library.name.startswith("libdetfuse_runtime."):
            library.unlink()
    return lambda *words: subprocess.run(
        [folder / "detect", *words], capture_output=True, text=True
    )


def write_files(folder, proto, *flags):
    """Writes model.dfa and photo.ppm, and returns the pixels."""
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    detfuse("compile", folder / "model.onnx", "--device=cpu", "-o", folder, *flags)
    pixels = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    (folder / "photo.ppm").write_bytes(f"P6 {WIDTH} {HEIGHT} 255\n".encode() + pixels.tobytes())
    return pixels


@pytest.mark.parametrize("with_nms", [False, True])
def test_it_prints_what_onnx_runtime_finds(detect, tmp_path, with_nms):
    proto = detector(with_nms)
    pixels = write_files(tmp_path, proto, f"--pixels=letterbox={WIDTH},mean=0.5")
    done = detect(tmp_path / "model.dfa", tmp_path / "photo.ppm")
    assert (done.returncode, done.stderr) == (0, "")

    boxed = np.pad(pixels, [[(WIDTH - HEIGHT) // 2] * 2, [0, 0], [0, 0]], constant_values=114)
    image = np.float32(boxed.transpose(2, 0, 1)[None] / 255 - 0.5)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    labels, boxes, scores = session.run(None, {"image": image})
    expected = np.column_stack([labels.ravel(), scores.ravel(), boxes.reshape(-1, 4)])
    expected = expected[expected[:, 1] >= 0.7]
    printed = [re.findall(r"[\d.]+", line) for line in done.stdout.splitlines()]
    assert len(expected) > 2
    np.testing.assert_allclose(np.float64(printed), expected, atol=6e-4, strict=True)


def test_it_names_what_is_wrong(detect, tmp_path):
    write_files(tmp_path, detector(with_nms=False))
    artifact, photo = tmp_path / "model.dfa", tmp_path / "photo.ppm"
    for words, cause in (
        ([], "usage"),
        ([artifact, tmp_path / "none.jpg"], "none.jpg"),
        ([tmp_path / "model.onnx", photo], "not a detfuse artifact"),
        ([artifact, photo], '"image"'),  # It was compiled without `--pixels`.
    ):
        done = detect(*words)
        assert done.returncode == 1 and cause in done.stderr
