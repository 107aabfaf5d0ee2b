"""With no `precision`, a GPU's kernels follow PyTorch's tf32 settings and autocast."""

import contextlib

import pytest
import torch
from torch import nn
from torch_harness import (
    DEVICE,
    Function,
    assert_close,
    compiled,
    conv,
    error,
    nothing_compiles,
    placed,
)
from torchvision import ops

from detfuse.torch import explain, optimize

pytestmark = pytest.mark.filterwarnings("error:detfuse")


def on_gpu(model, **options):
    return optimize(placed(model), simulate=None if DEVICE == "cuda" else "sm_90", **options)


def maps(*shape):
    return placed(torch.randn(*shape or (2, 16, 6, 7)))


def block():
    model = nn.Sequential(conv(16, 16), nn.BatchNorm2d(16), nn.ReLU())
    model(torch.randn(2, 16, 5, 5))
    return model.eval()


def convs_of(fast):
    """Of the latest specialisation."""
    return {it for it in ("conv_mma", "conv_tiled") if it in explain(fast).compiled[""][0]}


@contextlib.contextmanager
def tf32(convs=False, products=False):
    backends = torch.backends.cudnn, torch.backends.cuda.matmul
    backends[0].allow_tf32, backends[1].allow_tf32 = convs, products
    try:
        yield
    finally:
        backends[0].allow_tf32 = backends[1].allow_tf32 = False


@pytest.mark.parametrize(
    ("make", "shape", "setting", "other"),
    [
        (block, (2, 16, 6, 7), "convs", "products"),
        (lambda: nn.ConvTranspose2d(16, 16, 2, 2), (2, 16, 6, 7), "convs", "products"),
        (lambda: nn.Linear(64, 16), (70, 64), "products", "convs"),
    ],
)
def test_each_call_follows_the_tf32_setting_of_its_op(make, shape, setting, other):
    fast, x = on_gpu(model := make().eval()), maps(*shape)
    exact = model(x)
    for _ in range(2):
        with tf32(**{setting: True}):
            assert 1e-5 < error(fast(x), exact) < 1e-2
        with tf32(**{other: True}):
            assert_close(fast(x), exact, 1e-5)
    with nothing_compiles(), tf32(**{setting: True}):
        assert error(fast(x), exact) > 1e-5


def test_an_explicit_fp32_and_the_variable_overrule_the_setting(monkeypatch):
    model, x = placed(block()), maps()
    exact = model(x)
    with tf32(convs=True, products=True):
        assert_close(on_gpu(model, precision="fp32")(x), exact, 1e-5)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert_close(on_gpu(model)(x), exact, 1e-5)


class Detector(nn.Module):
    """Ops that autocast narrows, ops that it widens, and ops that it leaves."""

    def __init__(self):
        super().__init__()
        self.stem, self.side, self.norm = block(), conv(16, 16, 1), nn.GroupNorm(4, 16)
        self.offsets, self.deformed = conv(16, 18), ops.DeformConv2d(16, 16, 3, padding=1)
        self.up, self.fc = nn.ConvTranspose2d(16, 8, 2, 2), nn.Linear(16 * 4, 5)
        self.scale = nn.Parameter(torch.rand(16, 1, 1))
        self.eval()

    def forward(self, x, boxes):
        y = self.stem(x)
        pooled = ops.roi_align(y, boxes, 2, sampling_ratio=2)
        return {
            "map": y,
            "residual": self.side(y) + x,
            "scaled": y * self.scale,
            "normed": self.norm(y),
            "joined": torch.cat([y, x], 1),
            "resized": nn.functional.interpolate(y, scale_factor=2.0),
            "masks": self.up(y).sigmoid(),
            # torchvision's op fails under the CPU's autocast.
            "deformed": self.deformed(y, self.offsets(y) / 8) if y.is_cuda else y,
            "pooled": pooled,
            "scores": self.fc(pooled.flatten(1)).softmax(1),
            "padded": nn.functional.pad(y, (1, 1, 1, 1), "reflect"),
            "exp": y.exp(),
            "mean": y.mean((2, 3)),
            "dynamic": nn.functional.conv2d(y, x[:, :, :1, :1]),
        }


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
def test_autocast_gives_its_own_types_from_tensor_cores(dtype, tolerance):
    fast = on_gpu(model := Detector())
    inputs = maps(), placed(torch.tensor([[0, 0.5, 1, 5, 4], [1, 2, 0, 6.5, 5]]))
    assert_close(fast(*inputs), model(*inputs))
    with torch.autocast(DEVICE, dtype):
        for _ in range(2):
            assert_close(fast(*inputs), model(*inputs), tolerance)
    assert compiled(fast) == {""} and convs_of(fast) == {"conv_mma"}
    with nothing_compiles():
        assert_close(fast(*inputs), model(*inputs))


def test_autocast_folds_a_batch_norm_as_fp32_does():
    fast, x = on_gpu(block()), maps()
    with torch.autocast(DEVICE, torch.float16):
        fast(x)
    assert "conv_mma: conv, bias_add, relu" in explain(fast, kernels=True)


@pytest.mark.parametrize("inside", [True, False])
def test_code_that_switches_autocast_gets_its_own_types(inside):
    def forward(first, second, x):
        y = first(x)
        with torch.autocast(DEVICE, torch.float16, enabled=inside):
            return y, second(y.float())

    fast, x = on_gpu(model := Function(forward, block(), block())), maps()
    with torch.autocast(DEVICE, torch.float16, enabled=not inside):
        for _ in range(3):
            assert_close(fast(x), model(x), 1e-2)
    assert compiled(fast) == {"layers.0", "layers.1"}
    with torch.autocast(DEVICE, torch.float16, enabled=inside):  # Now it switches nothing.
        assert_close(fast(x), model(x), 1e-2)
    assert "" in compiled(fast)


def test_the_squares_of_a_layer_norm_are_not_narrowed():
    def forward(first, norm, last, x):
        return last(norm(first(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))

    model, x = Function(forward, conv(16, 16), nn.LayerNorm(16), conv(16, 16, 1)), maps()
    fast = on_gpu(model, precision="fp16")
    fast(x)
    with nothing_compiles():
        assert_close(fast(x * 900), model(x * 900), 1e-2)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_kept_module_and_those_inside_it_compute_in_fp32(precision):
    model, x = placed(Function(lambda a, b, x: (a(x), b(x)), block(), block())), maps()
    exact = model(x)
    with tf32(convs=True):
        rounded, kept = on_gpu(model, precision=precision, keep_fp32="*s.1")(x)
    assert error(kept, exact[1]) < 1e-5 < error(rounded, exact[0])


def test_a_pattern_that_keeps_nothing_is_refused():
    with pytest.raises(ValueError, match="no module to keep in fp32 matches 'stme'.*'stem'"):
        optimize(Detector(), keep_fp32="stme")
