"""The ONNX `Loop` in which torchvision pastes masks, and loops that are nearly that."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torchvision.models.detection.roi_heads import paste_masks_in_image

import detfuse

pytestmark = pytest.mark.filterwarnings("ignore")

BOXES = np.float32(
    [[2, 3, 17, 11], [-4, -3, 6, 5], [15, 9, 40, 30], [5, 5, 5, 5], [0, 0, 23, 19], [7, 2, 8, 18]]
)


class Paste(torch.nn.Module):
    def forward(self, masks, boxes, image):
        return paste_masks_in_image(masks, boxes, tuple(image.shape))


def inputs(count=6, height=19, width=23):
    masks = np.random.default_rng(0).random((count, 1, 6, 6), "f4")
    return {"masks": masks, "boxes": BOXES[:count], "image": np.zeros((height, width), "f4")}


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    path = tmp_path_factory.mktemp("paste") / "paste.onnx"
    torch.onnx.export(
        Paste(),
        tuple(map(torch.from_numpy, inputs().values())),
        path,
        input_names=list(inputs()),
        dynamic_axes={"masks": {0: "n"}, "boxes": {0: "n"}, "image": {0: "h", 1: "w"}},
        opset_version=17,
        dynamo=False,
    )
    return onnx.load(path)


def assert_matches(model, proto, given):
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, given)[0]
    np.testing.assert_allclose(model.run(given)[0], wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_it_is_one_op(proto, device, tmp_path):
    onnx.save(proto, tmp_path / "paste.onnx")
    model = detfuse.compile(tmp_path / "paste.onnx", device=device)
    for given in (inputs(), inputs(1, 30, 18), inputs(0)):
        assert_matches(model, proto, given)


def body_of(proto):
    return next(it for it in proto.graph.node if it.op_type == "Loop").attribute[0].g


def changes(proto):
    """Copies in each of which one node of the body is a little different."""
    others = {"Add": "Sub", "Sub": "Add", "ReduceMax": "ReduceMin", "ReduceMin": "ReduceMax"}
    for i, original in enumerate(body_of(proto).node):
        if original.op_type not in (*others, "Constant", "ConstantOfShape", "Resize"):
            continue
        changed = copy.deepcopy(proto)
        node = body_of(changed).node[i]
        node.op_type = others.get(node.op_type, node.op_type)
        for attribute in node.attribute:
            if attribute.name == "value":
                value = numpy_helper.to_array(attribute.t)
                attribute.t.CopyFrom(numpy_helper.from_array((value + 1).astype(value.dtype)))
            if attribute.name == "coordinate_transformation_mode":
                attribute.s = b"align_corners"
        yield changed


def test_a_loop_that_differs_is_refused_or_gives_its_own_result(proto, tmp_path):
    refused = 0
    for changed in changes(proto):
        onnx.save(changed, tmp_path / "changed.onnx")
        try:
            model = detfuse.compile(tmp_path / "changed.onnx", device="cpu")
        except detfuse.Error as error:
            assert "the loop in which torchvision pastes masks" in str(error)
            refused += 1
        else:
            assert_matches(model, changed, inputs())
    assert refused >= 30
