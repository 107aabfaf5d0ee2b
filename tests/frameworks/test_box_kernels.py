"""Rotated RoIAlign and RoIPool against the kernels of mmcv and detectron2 themselves.

mmcv has RoIPool only for GPUs, and its CPU kernel refuses some rotated boxes, so the CUDA source
that it installs also runs here, on the simulator.
"""

import ctypes
import functools
import itertools
import math
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import detfuse
from detfuse.torch import custom_ops, explain, optimize

SIZE, SCALE = (3, 7), 0.25
IMAGE = torch.tensor([92.0, 68.0])  # Its width and height.
# Where, and with which rules turned off. Without `roi_align`, the hand-written kernel runs.
TARGETS = list(itertools.product([None, "sm_80"], [(), "roi_align"]))


def features():
    return torch.randn(2, 20, 17, 23)


def rotated_boxes(half_turn):
    """Kx6 of each kind."""

    def boxes(centres, sizes, turns=None):
        count = len(centres)
        turns = torch.rand(count, 1) * 4 - 2 if turns is None else turns
        return torch.cat([torch.randint(2, (count, 1)), centres, sizes, turns * half_turn], 1)

    def inside(count):
        return torch.rand(count, 2) * IMAGE

    edges = torch.cartesian_prod(*(torch.tensor([-4, -2, 0, it, it + 2]) for it in IMAGE))
    return {
        "random": boxes(inside(40) * 1.4 - 15, 150 ** torch.rand(40, 2)),
        "border": boxes(edges, torch.tensor([[28.0, 12]] * 25), torch.randint(-2, 3, (25, 1)) / 2),
        "tiny": boxes(inside(6), torch.rand(6, 2).round(decimals=1) * torch.eye(2).repeat(3, 1)),
        "small": boxes(inside(6), torch.rand(6, 2)),
        "huge": boxes(inside(4) * 6, torch.tensor([[3e3, 2e3], [2e4, 9], [5, 1e4], [999, 999]])),
        "negative": boxes(inside(3), torch.tensor([[-30.0, 20], [30, -20], [-30, -20]])),
        "empty": torch.zeros(0, 6),
    }


def upright_boxes():
    """Kx5 of each kind, with the same centres and sizes, on halves of a pixel."""
    return {
        kind: torch.cat([it[:, :1], it[:, 1:3] - it[:, 3:5] / 2, it[:, 1:3] + it[:, 3:5] / 2], 1)
        .mul(2)
        .round()
        .div(2)
        for kind, it in rotated_boxes(1).items()
    }


class Call(nn.Module):
    def __init__(self, function, *settings):
        super().__init__()
        self.function, self.settings = function, settings
        self.eval()

    def forward(self, x, rois):
        return self.function(x, rois, *self.settings)


def check(ours, theirs, boxes, tolerance):
    x = features()
    wanted = {kind: theirs(x, rois) for kind, rois in boxes.items()}
    compiled = [optimize(ours, simulate=gpu, disable=off) for gpu, off in TARGETS]
    for model in ours, *compiled:
        model(x, boxes["random"])
        for kind, rois in boxes.items():
            most = float(wanted[kind].abs().max()) if len(rois) else 0
            got = model(x, rois)
            torch.testing.assert_close(
                got, wanted[kind], rtol=0, atol=tolerance * most, msg=f"{kind}: {{}}".format
            )
    for model, (_, off) in zip(compiled, TARGETS, strict=True):
        (plan,) = explain(model).compiled[""]
        assert ("roi_align_handwritten: " if off else "roi_align: ") in plan


def succeed(status):
    assert status == 0


@functools.cache
def simulated_kernel(mmcv, name):
    """The driver, and mmcv's CUDA kernel for fp32."""
    folder = Path(mmcv.__file__).parent / "csrc/common/cuda"
    files = "common_cuda_helper.hpp", f"{name}_cuda_kernel.cuh"
    source = re.sub("#include.*", "", "\n".join((folder / it).read_text() for it in files))
    entry = f"{name}_forward_cuda_kernel<float>".encode()
    nvrtc, program = ctypes.CDLL(os.environ["DETFUSE_NVRTC"]), ctypes.c_void_p()
    succeed(nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None))
    succeed(nvrtc.nvrtcAddNameExpression(program, entry))
    flags = b"-arch=compute_80 -default-device --no-cache -DFLT_MAX=0x1.fffffep127f".split()
    succeed(nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)))
    size, symbol = ctypes.c_size_t(), ctypes.c_char_p()
    succeed(nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size)))
    succeed(nvrtc.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value)))
    succeed(nvrtc.nvrtcGetLoweredName(program, entry, ctypes.byref(symbol)))

    driver = ctypes.CDLL(next(Path(detfuse.__file__).parent.rglob("libdetfuse_sim.so")))
    context, module, kernel = (ctypes.c_void_p() for _ in range(3))
    succeed(driver.cuInit(0))
    succeed(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    succeed(driver.cuCtxSetCurrent(context))
    succeed(driver.cuModuleLoadData(ctypes.byref(module), ptx))
    succeed(driver.cuModuleGetFunction(ctypes.byref(kernel), module, symbol))
    return driver, kernel


def launch(mmcv, name, *arguments):
    """Runs that kernel, and copies its tensors back."""
    driver, kernel = simulated_kernel(mmcv, name)
    types = {bool: ctypes.c_bool, int: ctypes.c_int, float: ctypes.c_float}
    values = [types.get(type(it), ctypes.c_void_p)() for it in arguments]
    copies = []
    for argument, value in zip(arguments, values, strict=True):
        if not isinstance(argument, torch.Tensor):
            value.value = argument
        elif argument.numel():
            host, size = ctypes.c_void_p(argument.data_ptr()), ctypes.c_size_t(argument.nbytes)
            succeed(driver.cuMemAlloc_v2(ctypes.byref(value), size))
            succeed(driver.cuMemcpyHtoD_v2(value, host, size))
            copies.append((host, value, size))
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    succeed(driver.cuLaunchKernel(kernel, 8, 1, 1, 128, 1, 1, 0, None, pointers, None))
    for host, device, size in copies:
        succeed(driver.cuMemcpyDtoH_v2(host, device, size))
        succeed(driver.cuMemFree_v2(device))


@pytest.mark.parametrize("ratio", [0, 2])
def test_detectron2s_rotated_roi_align(ratio):
    layers = pytest.importorskip("detectron2.layers")
    theirs, boxes = layers.ROIAlignRotated(SIZE, SCALE, ratio), rotated_boxes(180)
    with pytest.raises(RuntimeError, match="non-negative"):
        theirs(features(), boxes.pop("negative"))
    ours = Call(custom_ops.roi_align_rotated, SCALE, *SIZE, ratio, True, math.pi / 180)
    check(ours, theirs, boxes, 1e-4)


@pytest.mark.parametrize(
    "ratio, aligned, clockwise",
    [(0, True, False), (2, True, True), (0, False, True), (3, False, False)],
)
def test_mmcvs_rotated_roi_align(ratio, aligned, clockwise):
    mmcv = pytest.importorskip("mmcv.ops")

    def theirs(x, rois):
        if not aligned or (rois[:, 3:5] >= 0).all():
            return mmcv.RoIAlignRotated(SIZE, SCALE, ratio, aligned, clockwise)(x, rois)
        out = x.new_zeros(len(rois), x.shape[1], *SIZE)
        settings = SCALE, ratio, aligned, clockwise, *x.shape[1:], *SIZE
        launch(mmcv, "roi_align_rotated", out.numel(), x, rois, *settings, out)
        return out

    angle_scale = -1.0 if clockwise else 1.0
    ours = Call(custom_ops.roi_align_rotated, SCALE, *SIZE, ratio, aligned, angle_scale)
    check(ours, theirs, rotated_boxes(math.pi), 1e-4)


@pytest.mark.parametrize("scale", [SCALE, 0.3])
def test_mmcvs_roi_pool(scale):
    mmcv = pytest.importorskip("mmcv.ops")

    def theirs(x, rois):
        out = x.new_zeros(len(rois), x.shape[1], *SIZE)
        launch(mmcv, "roi_pool", out.numel(), x, rois, out, None, *SIZE, scale, *x.shape[1:])
        return out

    check(Call(custom_ops.roi_pool, scale, *SIZE, "mmcv"), theirs, upright_boxes(), 0)


def test_detectron2s_roi_pool():
    poolers = pytest.importorskip("detectron2.modeling.poolers")
    (theirs,) = poolers.ROIPooler(SIZE, [SCALE], 0, "ROIPool").level_poolers
    check(Call(custom_ops.roi_pool, SCALE, *SIZE, "torchvision"), theirs, upright_boxes(), 0)
