"""Runs a model on ONNX Runtime with and without the provider."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import onnxruntime
import pytest
from cli_harness import assert_close, model, node, noise

import detfuse.ort

needs_provider = pytest.mark.skipif(
    not Path(detfuse.__file__).with_name("lib").joinpath("libdetfuse_ort.so").exists(),
    reason="built without ONNX Runtime's headers",
)


def source_of(proto):
    return proto if isinstance(proto, Path) else proto.SerializeToString()


def settings(severity=2, **entries):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = severity, 2
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


def plain(proto, options=None):
    return onnxruntime.InferenceSession(
        source_of(proto), options or settings(), providers=["CPUExecutionProvider"]
    )


class Pair:
    def __init__(self, proto, device="cpu", session_options=None, **options):
        self.folder = tempfile.TemporaryDirectory()
        session_options = session_options or settings()
        session_options.enable_profiling = True
        session_options.profile_file_prefix = os.path.join(self.folder.name, "profile")
        self.ours = detfuse.ort.session(source_of(proto), device, session_options, **options)
        self.alone = plain(proto, settings(max(session_options.log_severity_level, 2)))

    def check(self, inputs, tolerance=1e-4):
        results = zip(self.ours.run(None, inputs), self.alone.run(None, inputs), strict=True)
        for got, expected in results:
            assert_close(got, expected, tolerance)
        return self

    def ran(self):
        return kernels_of(self.ours)


def kernels_of(session):
    """Ends the profile, and counts its nodes by operator. Ours are "detfuse"."""
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = {it["name"]: it["args"] for it in events if it["name"].endswith("kernel_time")}
    return Counter(
        "detfuse" if it["provider"] == "detfuse" else it["op_name"] for it in nodes.values()
    )


def conv(source, result, name=None, weight="w"):
    return node("Conv", f"{source},{weight}", result, name=name or result, pads=[1, 1, 1, 1])


def image(height=9, width=11):
    return {"x": noise(1, 16, height, width)}


def on_images(nodes, weights=None, outputs=("y",), more=None):
    """A model of `x`, whose height and width are symbols, with the filter `w`."""
    weights = {"w": noise(16, 16, 3, 3) / 12, **(weights or {})}
    shapes = {"x": [1, 16, "h", "w"]}
    return model(nodes, image() | (more or {}), weights, outputs=outputs, shapes=shapes)


def two_stages():
    """The map `r` passes from the first part to the second, and a gate through ONNX Runtime."""
    return on_images(
        [
            conv("x", "a", "stem/conv"),
            node("Relu", "a", "r"),
            node("GlobalAveragePool", "r", "mean"),
            node("Atan", "mean", "gate", name="gate"),
            node("Mul", "r,gate", "gated"),
            conv("gated", "y", "head/conv"),
        ]
    )
