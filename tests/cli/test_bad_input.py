"""Bad input exits 1, names the cause and writes nothing."""

import numpy as np
import onnx
import pytest
from cli_harness import DEVICES, Case, detfuse, model, node, noise, small_conv

X = {"x": noise(1, 4, 5, 5)}
W = {"w": noise(4, 4, 3, 3)}


def conv(inputs="x,w", weights=W, **attributes):
    return model([node("Conv", inputs, name="stem", **attributes)], X, weights)


MODELS = {
    "op": (model([node("Hardmax", "x", name="pick")], X), ["Hardmax", "pick", "not supported"]),
    "domain": (model([node("Relu", "x", domain="custom")], X), ["custom"]),
    "old_opset": (model([node("Relu", "x")], X, opset=6), ["opset 6", "7 to 29"]),
    "new_opset": (model([node("Relu", "x")], X, opset=30), ["opset 30"]),
    "undefined": (conv("x,missing"), ["stem", "missing"]),
    "cycle": (model([node("Relu", "y")], X), ["cycle", "Relu"]),
    "attribute": (conv(stride=2), ["stem", '"stride"']),
    "negative_pads": (conv(pads=[-1, 0, 0, 0]), ["stem", "pads"]),
    "groups": (conv(group=3), ["stem", "4 but must be 12"]),
    "bias": (conv("x,w,b", W | {"b": noise(3)}), ["stem", "bias is 3 but must be 4"]),
    "enormous": (conv(pads=[10**6] * 4), ["stem", "number of elements"]),
    "float64": (conv(weights={"w": np.zeros((4, 4, 3, 3))}), ['"w"', "DOUBLE"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(name, tmp_path):
    proto, words = MODELS[name]
    said = Case(tmp_path, proto, X).refusal()
    assert all(word in said for word in ["model.onnx", *words]), said


INPUTS = {
    "name": ({"image": noise(1, 8, 6, 7)}, ['"image"', '"x"']),
    "missing": ({}, ['"x"', "not given"]),
    "channels": ({"x": noise(1, 5, 6, 7)}, ['"x"', "5, not 8"]),
    "rank": ({"x": noise(8, 6, 7)}, ['"x"', "rank"]),
    "type": ({"x": noise(1, 8, 6, 7).astype(np.float16)}, ['"x"', "f16", "f32"]),
    "float64": ({"x": np.zeros((1, 8, 6, 7))}, ['"x"', "float64"]),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", INPUTS)
def test_input(name, device, tmp_path):
    inputs, words = INPUTS[name]
    said = Case(tmp_path, small_conv()[0], inputs).refusal(device=device)
    assert all(word in said for word in words), said


@pytest.mark.parametrize("name", ["model.onnx", "0.npy"])
def test_cut_file(name, tmp_path):
    case = Case(tmp_path, *small_conv())
    whole = (tmp_path / name).read_bytes()
    for size in [0, 1, 9, 40, len(whole) // 2, len(whole) - 6, len(whole) - 1]:
        (tmp_path / name).write_bytes(whole[:size])
        assert name in case.refusal()


def test_external_weights_stay_in_the_models_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    proto = conv()
    (tmp_path / "w.bin").write_bytes(proto.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "../w.bin")
    assert "../w.bin" in Case(tmp_path / "inner", proto, X).refusal()


def test_a_link_cannot_lead_out_of_it_either(tmp_path):
    (tmp_path / "inner").mkdir()
    proto = conv()
    (tmp_path / "w.bin").write_bytes(proto.graph.initializer[0].raw_data)
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "w.bin")
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "link.bin")
    assert "link.bin" in Case(tmp_path / "inner", proto, X).refusal()


def test_a_failed_write_keeps_the_earlier_results(tmp_path):
    proto = model([node("Relu", "x", "a"), node("Tanh", "x", "b")], X, outputs="ab")
    case = Case(tmp_path, proto, X)
    (case.out / "b.npy").mkdir(parents=True)
    (case.out / "a.npy").write_text("earlier")
    assert "b.npy" in case.call(device="ref", status=1).stderr
    assert (case.out / "a.npy").read_text() == "earlier"
    assert len(list(case.out.iterdir())) == 2


@pytest.mark.parametrize(
    "words",
    ["", "run", "run m.onnx", "opt m --precision fp8", "opt m --arch 80", "bench m --input x"],
)
def test_wrong_usage_exits_2(words):
    assert detfuse(*words.split(), status=2).stderr
