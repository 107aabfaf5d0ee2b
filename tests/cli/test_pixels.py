"""`--pixels`: a model that takes frames gives what it gave for the floats that they stand for."""

import numpy as np
import onnxruntime
import pytest
from cli_harness import DEVICE, DEVICES, Case, assert_close, detfuse, model, node, noise

WEIGHTS = {"w": noise(8, 3, 3, 3), "first": np.int64([0])}
FRAME = np.random.default_rng(0).integers(256, size=(1, 21, 40, 3), dtype=np.uint8)


def on_onnxruntime(proto, **inputs):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)[0]


def letterboxed():
    """FRAME in 24 by 16: its 21 rows become 13, with one above them and two below."""
    x = {"x": FRAME.transpose(0, 3, 1, 2).astype(np.float32)}
    resize = model(
        [node("Resize", "x,,,size", mode="linear")], x, {"size": np.int64([1, 3, 13, 24])}
    )
    margins = [(0, 0), (0, 0), (1, 2), (0, 0)]
    return np.pad(on_onnxruntime(resize, **x), margins, constant_values=114) / np.float32(255)


def stem(shape=(1, 3, 16, 24), before=(), dtype=np.float32, others=None):
    """A conv, whose map is flattened by its own size."""
    nodes = [
        *before,
        node("Conv", "map,w" if before else "x,w", "c", strides=[2, 2], pads=[1] * 4),
        node("Flatten", "c", axis=2),
    ]
    inputs = {"x": np.zeros(1, dtype)} | (others or {})
    return model(nodes, inputs, WEIGHTS, shapes={"x": shape})


@pytest.fixture(scope="module")
def expected():
    return on_onnxruntime(stem(), x=letterboxed())


FORMS = {
    "fixed": (stem(), "letterbox", FRAME),
    "symbolic": (stem(["n", "c", "h", "w"]), "letterbox=24x16", FRAME),
    "bgr": (stem(), "letterbox,bgr", FRAME[..., ::-1]),
    "no batch": (
        stem([3, "h", "w"], [node("Unsqueeze", "x,first", "map")]),
        "letterbox=24x16",
        FRAME[0],
    ),
    "channels last": (
        stem([1, 16, 24, 3], [node("Transpose", "x", "map", perm=[0, 3, 1, 2])]),
        "letterbox",
        FRAME,
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_one_kernel_leads_from_the_frame_to_the_conv(tmp_path, expected, form, device):
    proto, words, frame = FORMS[form]
    case = Case(tmp_path, proto, {"x": frame})
    assert_close(case.run("--pixels", words, device=device)["y"], expected)
    if device == DEVICE:
        first, second, *_ = case.explain("--pixels", words)["kernels"]
        assert "resize" in first["ops"] and "conv" in second["ops"]


@pytest.mark.parametrize("device", DEVICES)
def test_rows_may_be_padded_and_channels_reversed(tmp_path, expected, device):
    case = Case(tmp_path, stem(), {"x": FRAME})
    got = case.run("--pixels=letterbox,placement=at", "--strides=x=0,167,4,-1+3", device=device)
    assert_close(got["y"], expected)
    assert got["at"].tolist() == [0, 1, 24, 13]


def test_an_artifact_takes_frames_with_no_compiler(tmp_path, expected):
    source = Case(tmp_path, stem(), {}).model
    detfuse(
        "compile",
        source,
        "--pixels=letterbox",
        "--precision=fp16",
        "--arch=sm_80",
        "-o",
        tmp_path / "built",
    )
    case = Case(tmp_path, tmp_path / "built/model.dfa", {"x": FRAME})
    got = case.run(env={"DETFUSE_NVRTC": "none", "DETFUSE_LLVM": "none"}, device=DEVICE)
    assert_close(got["y"], expected, 5e-3)


def test_a_fused_text_takes_frames_and_its_own_text_reads_back(tmp_path, expected):
    source = Case(tmp_path, stem([1, 3, "h", "w"]), {}).model
    detfuse("opt", source, "--arch=sm_80", "-o", tmp_path / "fused.dfir")
    detfuse(
        "opt",
        tmp_path / "fused.dfir",
        "--pixels=letterbox=24x16",
        "--passes=none",
        "-o",
        tmp_path / "frames.dfir",
    )
    case = Case(tmp_path, tmp_path / "frames.dfir", {"x": FRAME})
    assert_close(case.run()["y"], expected)
    assert_close(case.run("--shape=x=1,21,40,3", device="ref")["y"], expected)
    assert_close(case.run("--shape=x=1,rows,columns,3", device="ref")["y"], expected)


def test_a_grey_half_image_beside_other_inputs(tmp_path):
    inputs = {"gain": np.float16([[[2]]]), "x": np.zeros((1, 1, 21, 40), np.float16)}
    grey = FRAME[..., :1]
    case = Case(tmp_path, model([node("Mul", "x,gain")], inputs), inputs | {"x": grey})
    got = case.run("--pixels=input=x,range=255,mean=128,std=64", device="ref")["y"]
    assert_close(got, np.float16(grey.transpose(0, 3, 1, 2) / 32 - 4), 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_frame_with_no_pixels_is_refused(tmp_path, device):
    case = Case(tmp_path, stem(), {"x": FRAME[:, :0]})
    assert "is 0 but must be at least 1" in case.refusal("--pixels=letterbox", device=device)


@pytest.mark.parametrize(
    "words, said",
    [
        ("leterbox", 'no word "leterbox"; there are letterbox'),
        ("640x640", 'no word "640x640"'),
        ("letterbox=0", '"0" is no whole number from 1'),
        ("letterbox=64x", '"" is no whole number'),
        ("resize=1x2x3", '"2x3" is no whole number'),
        ("letterbox=99999999999999999999", "is no whole number"),
        ("letterbox,resize", "letterbox does not go with resize"),
        ("bgr,bgr", '"bgr" is given twice'),
        ("bgr=1", "bgr: it takes no value"),
        ("imagenet=1", "imagenet: it takes no value"),
        ("mean", "mean: it needs a value"),
        ("mean=nan", '"nan" is no finite number'),
        ("std=1,0,1", 'std: "0" is not above 0'),
        ("letterbox,pad=256", "is not from 0 to 255"),
        ("resize,corner", "corner needs letterbox or multiple"),
        ("placement=", "the name is empty"),
    ],
)
def test_bad_words_are_wrong_usage(words, said):
    assert said in detfuse("explain", "none.onnx", "--pixels", words, status=2).stderr


TWO = {"z": noise(1, 3, 4, 4)}


@pytest.mark.parametrize(
    "proto, words, said",
    [
        (stem(), "letterbox=16x24", "f32[1,3,16,24], so its height cannot be 24"),
        (stem(), "letterbox,multiple=8", "its height cannot follow the frame's"),
        (stem([1, 3, "h", "w"]), "letterbox", "say which size it shall have"),
        (stem([1, 3, "s", "s"]), "resize=8x4", "its width cannot be 8"),
        (stem(), "mean=1,2", "mean has 2 numbers, but the image has 3 channels"),
        (stem(), "input=image", 'the model has no input "image"'),
        (stem(), "placement=y", 'two outputs are "y"'),
        (stem(others=TWO), "rgb", 'any of "x", "z"; name it with input=NAME'),
        (model([node("Abs", "x")], {"x": FRAME}), "rgb", "no input is an image"),
        (model([node("Abs", "x")], {"x": noise(1, 1, 4, 4)}), "bgr", "only 3 channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_words_that_do_not_suit_the_model_are_refused(tmp_path, proto, words, said):
    assert said in Case(tmp_path, proto, {}).refusal("--pixels", words, device="ref")


@pytest.mark.parametrize("device", DEVICES)
def test_a_resize_of_integers_may_have_margins_and_be_cropped(tmp_path, device):
    (tmp_path / "g.dfir").write_text("""graph @g(%x: i32[2,3]) {
      %y = resize(%x) {shape=[2,6], before=[1,-1], after=[0,2], value=-7}
      %z = resize(%x) {shape=[2,6], mode=linear, before=[0,1], after=[0,0], value=9} : f32[2,7]
      return %y, %z
    }""")
    case = Case(tmp_path, tmp_path / "g.dfir", {"x": np.int32([[0, 2, 4], [10, 20, 30]])})
    got = case.run(device=device)
    assert got["y"].tolist() == [[-7] * 7, [0, 2, 2, 4, 4, -7, -7], [10, 20, 20, 30, 30, -7, -7]]
    assert got["z"].tolist() == [[9, 0, 1, 2, 3, 4, 4], [9, 10, 15, 20, 25, 30, 30]]


OWN_STEPS = {
    "normalises": ([node("Sub", "mean,x", "t"), node("Div", "t,mean", "even")], True),
    "divides by it": ([node("Add", "x,mean", "t"), node("Div", "mean,t", "even")], False),
    "weighs columns": ([node("Mul", "x,columns", "even")], False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", OWN_STEPS)
def test_a_models_own_resize_reads_the_frame_where_that_gives_the_same(tmp_path, steps, device):
    nodes, fuses = OWN_STEPS[steps]
    nodes = [
        *nodes,
        node("Unsqueeze", "even,first", "batch"),
        node("Resize", "batch,,,size", "small", mode="linear"),
        node("Squeeze", "small,first", "one"),
        node("Pad", "one,pads,fill", "padded"),
        node("Unsqueeze", "padded,first", "map"),
        node("Conv", "map,w"),
    ]
    weights = WEIGHTS | {
        "mean": np.float32([0.4, 0.5, 0.6]).reshape(3, 1, 1),
        "columns": noise(40),
        "size": np.int64([1, 3, 13, 24]),
        "pads": np.int64([0, 1, 0, 0, 2, 8]),
        "fill": np.float32(0.25),
    }
    floats = {"x": FRAME[0].transpose(2, 0, 1) / np.float32(255)}
    proto = model(nodes, floats, weights, shapes={"x": [3, "h", 40]})
    case = Case(tmp_path, proto, {"x": FRAME[0]})
    assert_close(case.run("--pixels=rgb", device=device)["y"], on_onnxruntime(proto, **floats))
    assert ("conv" in case.explain("--pixels=rgb")["kernels"][1]["ops"]) == fuses
