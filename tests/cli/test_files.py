"""Files as people really save them give the same result as clean ones."""

import os
import shutil

import numpy as np
import onnx
import pytest
from cli_harness import ROOT, Case, assert_close, detfuse, model, node, noise, small_conv


@pytest.fixture
def clean(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("clean"), *small_conv()).run()["y"]


@pytest.mark.parametrize("store", [np.asfortranarray, lambda x: x.astype(">f4")])
def test_npy_order_and_endianness(store, clean, tmp_path):
    proto, inputs = small_conv()
    assert_close(Case(tmp_path, proto, {"x": store(inputs["x"])}).run()["y"], clean, 0)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_npy_versions(version, clean, tmp_path):
    proto, inputs = small_conv()
    case = Case(tmp_path, proto, inputs)
    with open(tmp_path / "0.npy", "wb") as file:
        np.lib.format.write_array(file, inputs["x"], version)
    assert_close(case.run()["y"], clean, 0)


def test_external_weights(clean, tmp_path):
    proto, inputs = small_conv()
    case = Case(tmp_path, proto, inputs)
    onnx.save(proto, case.model, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert_close(case.run()["y"], clean, 0)


def test_weights_listed_as_inputs_and_an_unsupported_node_that_nothing_reads(clean, tmp_path):
    proto, inputs = small_conv()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [8]))
    proto.graph.node.append(node("Hardmax", "x", "unread"))
    assert_close(Case(tmp_path, proto, inputs).run()["y"], clean, 0)


@pytest.mark.parametrize("unknown", [None, -1, "?", "-1", "None"])
def test_unknown_extents_need_not_be_equal(unknown, tmp_path):
    x = noise(2, 3)
    proto = model([node("Relu", "x")], {"x": x}, shapes={"x": [unknown, unknown]})
    assert_close(Case(tmp_path, proto, {"x": x}).run()["y"], np.maximum(x, 0), 0)


def test_every_dump_runs_and_gives_the_same_answer(clean, tmp_path):
    proto, inputs = small_conv()
    Case(tmp_path, proto, inputs).run("--dump-dir", tmp_path / "dump")
    dumps = sorted((tmp_path / "dump").glob("*.dfir"))
    assert [dumps[0].name, dumps[-1].name] == ["00-input.dfir", f"{len(dumps) - 1}-lanes.dfir"]
    assert any("ImplicitGemm" in file.read_text() for file in (tmp_path / "dump").glob("*.cu"))
    for dump in dumps:
        assert_close(Case(tmp_path, dump, inputs).run()["y"], clean, 0)


def test_names_stay_text(tmp_path):
    name = '../a"\n*/ #error %é'
    inputs = {"in put": noise(4)}
    proto = model([node("Relu", "in put", name, name=name)], inputs, outputs=[name])
    case = Case(tmp_path, proto, inputs)
    detfuse("opt", case.model, "-o", tmp_path / "saved.dfir")
    for source in (case, Case(tmp_path, tmp_path / "saved.dfir", inputs)):
        (y,) = source.run("--dump-dir", tmp_path / "dump").values()
        assert_close(y, np.maximum(inputs["in put"], 0), 0)
    assert not any("#error" in file.read_text() for file in (tmp_path / "dump").glob("*.cu"))


@pytest.mark.parametrize("name", ["written", "fused"])
def test_stored_format_1(name, tmp_path):
    samples = shutil.copytree(ROOT / "tests/samples/dfir-1", tmp_path / "moved")
    inputs = {key: np.load(samples / f"{key}.npy") for key in ("image", "boxes", "batch")}
    got = Case(tmp_path, samples / f"{name}.dfir", inputs).run()
    for key in ("masks", "crops"):
        assert_close(got[key], np.load(samples / f"{key}.npy"), 1e-2)


def test_text_from_windows(clean, tmp_path):
    proto, inputs = small_conv()
    text, tuning = tmp_path / "G.DFIR", tmp_path / "TUNING.JSON"
    detfuse("opt", Case(tmp_path, proto, inputs).model, "--passes=none", "-o", text)
    tuning.write_text('{"format": "detfuse-tuning",\n"version": 1,\n"gpus": {}}\n')
    for file in (text, tuning):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_close(Case(tmp_path, text, inputs).run("--tuning", tuning)["y"], clean, 0)


def test_an_artifacts_extension_in_capitals(tmp_path):
    detfuse("compile", Case(tmp_path, *small_conv()).model, "--arch=sm_80", "-o", tmp_path)
    assert "conv" in detfuse("explain", (tmp_path / "model.dfa").rename(tmp_path / "M.DFA")).stdout


def with_weights_beside(folder, kind):
    """The paths of a model and of the file that it names."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(small_conv()[0], folder / "m.onnx", save_as_external_data=True, location="w.bin")
    if kind == "onnx":
        return folder / "m.onnx", folder / "w.bin"
    detfuse("opt", folder / "m.onnx", "--passes=none", "-o", folder / "m.dfir")
    return folder / "m.dfir", folder / "m.dfir.safetensors"


def move_and_link(file, folder):
    folder.mkdir(parents=True, exist_ok=True)
    blob = file.rename(folder / f"{len(list(folder.iterdir())):040x}")
    file.symlink_to(os.path.relpath(blob, file.parent))


@pytest.mark.parametrize("kind", ["onnx", "dfir"])
@pytest.mark.parametrize("folder", ["snapshots/abc", "snapshots/abc/onnx"])
def test_a_hugging_face_cache(kind, folder, clean, tmp_path):
    files = with_weights_beside(tmp_path / folder, kind)
    for file in files:
        move_and_link(file, tmp_path / "blobs")
    assert_close(Case(tmp_path, files[0], small_conv()[1]).run()["y"], clean, 0)


@pytest.mark.parametrize(
    "models, weights",
    [(None, "blobs"), ("blobs", "other/blobs"), ("blobs", "blobs/inner"), ("home", "home")],
)
def test_links_that_only_resemble_one(models, weights, tmp_path):
    files = with_weights_beside(tmp_path / "snapshots/abc", "dfir")
    for file, folder in zip(files, (models, weights), strict=True):
        if folder:
            move_and_link(file, tmp_path / folder)
    assert "not inside the model's folder" in Case(tmp_path, files[0], small_conv()[1]).refusal()


def test_a_model_in_one_cannot_name_a_blob_that_it_has_no_link_to(tmp_path):
    text, weights = with_weights_beside(tmp_path / "snapshots/abc", "dfir")
    text.write_text(text.read_text().replace(weights.name, "../../blobs/other"))
    move_and_link(text, tmp_path / "blobs")
    weights.rename(tmp_path / "blobs/other")
    assert "not inside the model's folder" in Case(tmp_path, text, small_conv()[1]).refusal()


@pytest.mark.parametrize("name", ["m.onnx", "w.bin", "m.dfir", "m.dfir.safetensors", "0.npy"])
def test_a_git_lfs_pointer_is_called_one(name, tmp_path):
    path, _ = with_weights_beside(tmp_path, "dfir" if "dfir" in name else "onnx")
    case = Case(tmp_path, path, small_conv()[1])
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 1234\n"
    (tmp_path / name).write_text(pointer)
    assert f"{name} is a Git LFS pointer" in case.refusal()
