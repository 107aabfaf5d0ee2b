"""The Python package, where PyTorch is not installed."""

import gc
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tomllib

import detfuse

ROOT = Path(__file__).parents[2]
PACKAGE = Path(detfuse.__file__).parent
EXPORTS = ROOT / "tests/exports/data"
TWO_OUTPUTS = b"""graph @g(%"in/x": f32[n,4,h,w], %gain: f32[]) {
  %w = constant 0.5 : f32[2,4,1,1]
  %y = conv(%"in/x", %w)
  %scaled = mul(%y, %gain)
  %positive = less(%gain, %y)
  return %scaled as "scaled", %positive as "above"
}"""
POOL = b"""graph @g(%map: f32[1,4,h,w], %boxes: f32[k,4], %batch: i64[k]) {
  %y = roi_align(%boxes, %batch, %map) {size=[2,2]}
  return %y
}"""
X = np.random.default_rng(0).standard_normal((2, 4, 5, 6), np.float32)
SUMS = (X.sum(1, keepdims=True) / 2).repeat(2, 1)
TWO = np.float32(2)


@pytest.fixture(scope="module")
def model():
    return detfuse.compile(TWO_OUTPUTS, device="cpu")


def assert_close(got, wanted, tolerance=1e-4):
    assert got.shape == wanted.shape
    assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()


def mask_head():
    stored = np.load(EXPORTS / "mask_head.npz")
    return {key: stored[key] for key in stored if key != "out0"}, stored["out0"]


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("form", [str, Path, Path.read_bytes])
def test_an_onnx_model_gives_pytorchs_result(form, device):
    inputs, wanted = mask_head()
    model = detfuse.compile(form(EXPORTS / "mask_head.traced.onnx"), device=device)
    assert_close(model(**inputs), wanted)
    assert "conv_transpose" in model.explain()


def test_an_artifact_is_saved_and_loaded(tmp_path):
    inputs, wanted = mask_head()
    path = tmp_path / "a name with no suffix é"
    source = EXPORTS / "mask_head.traced.onnx"
    detfuse.compile(source, arch=["sm_75", "sm_90a"], precision="fp16").save(path)
    for stored in (path, path.read_bytes()):
        assert_close(detfuse.compile(stored, device="sim")(inputs), wanted, 1e-2)
    with pytest.raises(detfuse.DamagedError, match="cut short"):
        detfuse.compile(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="compiled already"):
        detfuse.compile(path, precision="fp16")


def test_inputs_and_outputs_go_by_order_or_name(model):
    for outputs in (model(X, TWO), model(X, gain=TWO), model({"gain": TWO, "in/x": X})):
        scaled, above = outputs
        assert_close(scaled, SUMS * 2)
        assert outputs["above"] is above and np.array_equal(above, SUMS > 2)
    assert model.inputs[0] == detfuse.Port("in/x", "float32", ("n", 4, "h", "w"), False)
    assert model(X[:0], TWO)[0].shape == (0, 2, 5, 6)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[:, :, ::-1].copy()[:, :, ::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        OnlyDLPack,
    ],
)
def test_any_tensor_is_read_where_it_lies(model, form):
    assert_close(model(form(X), TWO)[0], SUMS * 2)


def test_results_are_written_into_the_callers_memory(model):
    room = np.zeros((2, 2, 5, 12), np.float32)
    out = [room[..., ::2], np.empty(SUMS.shape, bool)]
    assert model.run([X, TWO], out)[0] is out[0]
    assert_close(room[..., ::2], SUMS * 2)
    assert not room[..., 1::2].any()
    out[1].flags.writeable = False
    with pytest.raises(TypeError, match="output 1 is not a writable"):
        model.run([X, TWO], out)


def test_options_reach_the_compiler(tmp_path):
    model = detfuse.compile(
        b"\xef\xbb\xbf" + TWO_OUTPUTS.replace(b"\n", b"\r\n"),
        device="cpu",
        shapes={"in/x": (2, 4, "rows", 6)},
        outputs="y",
        native_edges=True,
        dump_dir=tmp_path,
    )
    assert model.outputs == (detfuse.Port("y", "float32", (2, 2, "rows", 6), True),)
    assert_close(y := model(X), SUMS)
    assert y.strides[1] == 4 and list(tmp_path.glob("*.dfir"))


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda m: m(X), ValueError, "2 inputs but was given 1"),
        (lambda m: m(X.astype(np.float64), TWO), ValueError, 'float64; convert it.*"in/x" is f32'),
        (lambda m: m(X[:, :3], TWO), ValueError, "axis 1 is 3, not 4"),
        (lambda m: m(X, TWO, gain=TWO), ValueError, "given twice"),
        (lambda m: m(X, TWO, TWO, other=TWO), ValueError, "no input 'other'"),
        (lambda m: m(gain=TWO), ValueError, "'in/x' was not given"),
        (lambda m: m(X.astype(">f4"), TWO), TypeError, "byte order"),
        (lambda m: m("x", TWO), TypeError, "input 0 is not a tensor"),
        (lambda m: m(X, np.array(2, object)), TypeError, "input 1 .* of object"),
        (lambda m: detfuse.compile(b"version https://git-lfs.github.com/spec/"), ValueError, "LFS"),
        (lambda m: m.save("/dev/null/m.dfa"), detfuse.Error, "cannot .*/dev/null"),
        (lambda m: detfuse.compile("/nowhere/m.onnx"), FileNotFoundError, "m.onnx"),
        (lambda m: detfuse.compile(b"\xff\xff"), detfuse.Error, "ONNX"),
        (lambda m: detfuse.compile(TWO_OUTPUTS, device="gpu"), ValueError, "auto, cuda, cpu, sim"),
        (lambda m: detfuse.compile(TWO_OUTPUTS, exclude="z"), ValueError, "no node to exclude"),
    ],
)
def test_failures_are_ordinary_exceptions(model, call, kind, words):
    with pytest.raises(kind, match=words):
        call(model)


def test_no_gpu_is_logged_or_raised(monkeypatch, caplog):
    monkeypatch.setenv("DETFUSE_CUDA_DRIVER", "none")
    with caplog.at_level(logging.WARNING, "detfuse"):
        assert "Kernels for sm_" not in detfuse.compile(POOL).explain()
    assert "using the CPU, since no GPU was found" in caplog.text
    with pytest.raises(detfuse.UnavailableError):
        detfuse.compile(POOL, device="cuda")


def test_invalid_boxes_are_counted():
    pool = detfuse.compile(POOL, device="cpu")
    pooled = pool(X[:1], np.array([[0, 0, 3, 3], [np.nan] * 4], np.float32), np.zeros(2, np.int64))
    assert pool.invalid_boxes() == 1 and pooled[0].any() and not pooled[1].any()


def test_other_threads_run_during_a_call(model):
    """With so long a switch interval, they can only if the call lets go of the GIL."""
    big, ticks, stop = np.ones((8, 4, 512, 512), np.float32), [], threading.Event()
    out = model(big, TWO)

    def tick():
        while not stop.wait(1e-4):
            ticks.append(1)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        before = len(ticks)
        for _ in range(1000):
            if len(ticks) == before:
                model.run([big, TWO], out)
        assert len(ticks) > before
    finally:
        stop.set()
        sys.setswitchinterval(interval)


def test_threads_share_a_model_and_leave_nothing_behind(model):
    def count():
        gc.collect()
        return len(os.listdir("/proc/self/task"))

    before = count()
    with ThreadPoolExecutor(4) as pool:
        for gain, got in enumerate(pool.map(lambda it: model(X, np.float32(it))[0], range(200))):
            assert np.allclose(got, SUMS * gain, atol=1e-3)
    assert count() <= before + 4  # A thread that was joined may still be listed.


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_can_call_the_model():
    model, big = detfuse.compile(TWO_OUTPUTS, device="cpu", threads=3), np.tile(X, (1, 1, 40, 40))
    wanted = model(big, TWO)[0]

    def child():
        nonlocal model
        same = all(np.array_equal(model(big, TWO)[0], wanted) for _ in range(20))
        del model
        gc.collect()
        sys.exit(not same)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_package_brings_the_command_and_its_own_libraries():
    done = subprocess.run([sys.executable, "-m", "detfuse", "ops"], capture_output=True, text=True)
    assert done.returncode == 0 and "roi_align" in done.stdout
    for binary in (
        *PACKAGE.glob("*.so"),
        PACKAGE / "bin/detfuse",
        *PACKAGE.glob("lib/libdetfuse*"),
    ):
        needs = re.findall(
            r"(lib(?:absl|zstd|detfuse)\S*) => (\S+)", subprocess.getoutput(f"ldd '{binary}'")
        )
        assert [name for name, path in needs if not path.startswith(str(PACKAGE))] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert detfuse.__version__ == project["version"] and "torch" not in sys.modules
