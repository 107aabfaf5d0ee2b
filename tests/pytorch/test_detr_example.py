"""examples/detr and the demo, on a small DETR of PyTorch's own modules with random weights."""

import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()
EXAMPLES = ROOT / "examples"
EXPORT = runpy.run_path(str(EXAMPLES / "detr/export.py"))["export"]
NAMES = ["cup", "dining table", "cat"]
WIDTH, QUERIES, ENCODER_HEADS, DECODER_HEADS = 32, 6, 4, 2
CONFIG = {
    "encoder_attention_heads": ENCODER_HEADS,
    "decoder_attention_heads": DECODER_HEADS,
    "num_queries": QUERIES,
    "id2label": {str(i): NAMES[i] for i in (2, 0, 1)},
}


def group(**modules):
    return nn.ModuleDict(modules)


class Layer(nn.Module):
    def __init__(self, heads, *attentions):
        super().__init__()
        for name in attentions:
            self.add_module(name, nn.MultiheadAttention(WIDTH, heads, batch_first=True))
            self.add_module(f"{name}_layer_norm", nn.LayerNorm(WIDTH))
        self.fc1, self.fc2 = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, places, keys=None, values=None):
        x = self.self_attn_layer_norm(x + self.self_attn(x + places, x + places, x)[0])
        if keys is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + places, keys, values)[0])
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


def positions(height, width):
    def waves(size):
        angles = torch.arange(1, size + 1)[:, None] / size * 2 * math.pi
        angles = angles / 10000 ** (torch.arange(0, WIDTH // 2, 2) / (WIDTH // 2))
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    return torch.cat(torch.broadcast_tensors(waves(height)[:, None], waves(width)), -1).flatten(
        0, 1
    )


class Detr(nn.Module):
    """Its modules have the checkpoint's names."""

    def __init__(self):
        super().__init__()
        resnet = ResNet(Bottleneck, [2, 1, 2, 1], width_per_group=4)
        resnet.avgpool = resnet.fc = nn.Identity()
        encoders = [Layer(ENCODER_HEADS, "self_attn") for _ in range(2)]
        decoders = [Layer(DECODER_HEADS, "self_attn", "encoder_attn") for _ in range(2)]
        self.model = group(
            backbone=group(conv_encoder=group(model=resnet)),
            input_projection=nn.Conv2d(2048, WIDTH, 1),
            query_position_embeddings=nn.Embedding(QUERIES, WIDTH),
            encoder=group(layers=nn.ModuleList(encoders)),
            decoder=group(layers=nn.ModuleList(decoders), layernorm=nn.LayerNorm(WIDTH)),
        )
        self.class_labels_classifier = nn.Linear(WIDTH, len(NAMES) + 1)
        layers = nn.ModuleList(nn.Linear(WIDTH, it) for it in (WIDTH, WIDTH, 4))
        self.bbox_predictor = group(layers=layers)
        for name, tensor in self.state_dict().items():
            if tensor.ndim == 1:  # Ones and zeros would hide a mix-up.
                tensor += torch.rand_like(tensor) * 0.4 - 0.2
            elif re.search("in_proj|decoder.*out_proj|classifier", name):
                tensor *= 5  # So that the queries differ.
        self.class_labels_classifier.bias.data[1] += 2  # So that the demo has boxes to show.

    def forward(self, image):
        model = self.model
        features = nn.Sequential(*model.backbone.conv_encoder.model.children())(image)
        features = model.input_projection(features)
        cells, places = features.flatten(2).transpose(1, 2), positions(*features.shape[2:])
        for layer in model.encoder.layers:
            cells = layer(cells, places)
        x = torch.zeros(len(image), QUERIES, WIDTH)
        for layer in model.decoder.layers:
            x = layer(x, model.query_position_embeddings.weight, cells + places, cells)
        x = model.decoder.layernorm(x)
        scores, labels = self.class_labels_classifier(x).softmax(-1)[..., :-1].max(-1)
        first, second, last = self.bbox_predictor.layers
        centres, sizes = last(second(first(x).relu()).relu()).sigmoid().chunk(2, -1)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], -1), scores, labels

    def checkpoint(self):
        weights = {}
        for name, tensor in self.state_dict().items():
            if "in_proj_" in name:
                for part, third in zip("qkv", tensor.chunk(3), strict=True):
                    weights[name.replace("in_proj_", f"{part}_proj.")] = third.numpy()
            else:
                weights[name] = tensor.numpy()
        return weights


@pytest.fixture
def detr(tmp_path):
    """It is exported to `tmp_path`, beside a photograph of 300 by 200."""
    made = Detr().eval()
    EXPORT(made.checkpoint(), CONFIG, tmp_path)
    photo = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "in.png")
    return made


def find(detr, folder, size):
    image = np.asarray(Image.open(folder / "in.png")) / 255
    image = torch.from_numpy((image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    image = nn.functional.interpolate(image.permute(2, 0, 1)[None], size, mode="bilinear")
    return [it[0] for it in detr(image)]


def assert_shown(lines, drawn, found, threshold):
    boxes, scores, labels = found
    best = scores.argsort(descending=True)[: (scores >= threshold).sum()]
    assert len(best) > 0
    for line, i in zip(lines, best, strict=True):
        caption, sides = line.strip().split(" at ")
        name, score = caption.rsplit(" ", 1)
        assert name == NAMES[labels[i]] and abs(float(score) - scores[i]) < 0.006
        box = [int(it) for it in sides.split(",")]
        np.testing.assert_allclose(box, boxes[i] * torch.tensor([300, 200] * 2), atol=0.51)
    assert Image.open(drawn).getpixel((box[2], box[3])) == (0, 255, 0)


def script(name, *words, **options):
    words = [sys.executable, EXAMPLES / name, *words]
    return subprocess.run(words, capture_output=True, text=True, **options)


def test_the_export_gives_what_pytorch_does_at_any_size(detr, tmp_path):
    session = onnxruntime.InferenceSession(tmp_path / "detr.onnx")
    for shape in ((1, 3, 96, 160), (2, 3, 131, 70)):
        image = torch.randn(shape)
        got = session.run(["boxes", "scores", "labels"], {"image": image.numpy()})
        for ours, theirs in zip(got, detr(image), strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-4, strict=True)
    assert (tmp_path / "labels.txt").read_text().splitlines() == NAMES


def test_an_interrupted_export_leaves_no_model(tmp_path, monkeypatch):
    write = Path.write_bytes

    def fill_the_disk(path, data):
        write(path, data[:1000])
        if len(data) > 1000:
            raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        EXPORT(Detr().checkpoint(), CONFIG, tmp_path)
    assert not (tmp_path / "detr.onnx").exists()


def test_the_boxes_that_reach_the_threshold_are_drawn_the_best_first():
    draw = runpy.run_path(str(EXAMPLES / "detr/photos.py"))["draw"]
    boxes = [[0.1, 0.5, 0.4, 0.9], [0.5, 0.5, 0.9, 0.8], [-0.1, 0, 1.1, 0.25]]
    found = [np.array([it]) for it in (boxes, [0.75, 0.5, 0.9], [2, 1, 0])]
    photo = Image.new("RGB", (300, 200))
    lines = draw(photo, NAMES, found)
    assert lines == ["cup 0.90 at -30, 0, 330, 50", "cat 0.75 at 30, 100, 120, 180"]
    assert photo.getpixel((120, 180)) == photo.getpixel((150, 50)) == (0, 255, 0)
    assert photo.crop((130, 60, 300, 200)).getbbox() is None
    assert photo.crop((0, 3, 100, 45)).getbbox()[0] > 0  # The caption is not cut off.


def test_detect_prints_and_draws_what_pytorch_finds(detr, tmp_path):
    found = find(detr, tmp_path, (800, 1200))
    threshold = found[1].sort().values[2:4].mean().item()
    words = [tmp_path, tmp_path / "in.png", tmp_path / "out.png", f"--threshold={threshold}"]
    done = script("detr/detect.py", *words, "--device=cpu")
    assert done.returncode == 0, done.stderr
    assert_shown(done.stdout.splitlines(), tmp_path / "out.png", found, threshold)


def test_the_demo_ends_on_the_boxes_the_kernels_and_the_gain(detr, tmp_path):
    done = script("demo.py", BUILD / "detfuse", tmp_path, tmp_path / "in.png")
    assert done.returncode == 0, done.stderr
    commands, boxes, kernels, times, gain = done.stdout.split("\n\n")
    assert "export.py" not in commands and len(done.stdout.splitlines()) < 30
    found = find(detr, tmp_path, (427, 640))
    assert_shown(boxes.splitlines()[1:], tmp_path / "boxes.png", found, 0.7)
    nodes, count = map(int, re.findall(r"(\d+) ONNX nodes became (\d+) ", kernels)[0])
    assert 0 < count < nodes and "<html" in (tmp_path / "kernels.html").read_text()
    theirs, ours = map(float, re.findall(r"([\d.]+) ms", times))
    assert "640x427" in times and "the same boxes" in times
    assert float(gain.split()[2]) == pytest.approx(theirs / ours, rel=0.1, abs=0.01)


def test_the_demo_claims_no_gain_for_other_boxes(detr, tmp_path):
    wrong = tmp_path / "detfuse"
    wrong.write_text(f'#!/bin/bash\nexec "{BUILD}/detfuse" "${{@/imagenet/imagenet,range=255}}"\n')
    wrong.chmod(0o755)
    done = script("demo.py", wrong, tmp_path, tmp_path / "in.png")
    assert done.returncode == 1 and "differ from ONNX Runtime's" in done.stderr
    assert "times as fast" not in done.stdout


def test_the_demo_names_the_cause_of_a_failed_download(tmp_path):
    (tmp_path / "safetensors").mkdir()
    (tmp_path / "safetensors/numpy.py").write_text("load_file = None")
    (tmp_path / "huggingface_hub.py").write_text(
        "from unittest.mock import Mock\n"
        "logging, hf_hub_download = Mock(), Mock(side_effect=OSError('No route.\\nMore words'))"
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "in.png")
    words = [BUILD / "detfuse", tmp_path / "demo", tmp_path / "in.png"]
    done = script("demo.py", *words, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    said = "Could not download facebook/detr-resnet-50 from Hugging Face: No route.\n"
    assert (done.returncode, done.stderr) == (1, said)


def test_the_demo_refuses_a_bad_photograph_before_it_downloads(tmp_path):
    done = script("demo.py", BUILD / "detfuse", tmp_path, tmp_path / "none.jpg")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("none.jpg: No such file or directory.\n")
