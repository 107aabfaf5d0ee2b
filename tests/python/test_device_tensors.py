"""Tensors on a GPU, with the simulator as the driver and this module as their library."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import detfuse

SIMULATOR = Path(detfuse.__file__).parent / "lib/libdetfuse_sim.so"
cuda = ctypes.CDLL(str(SIMULATOR))
CUDA, NON_BLOCKING = 2, 1


def call(name, *args):
    assert getattr(cuda, name)(*args) == 0, name


class Head(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("device_type", ctypes.c_int)]


class DeviceArray:
    streams = []

    def __init__(self, host):
        self.host, self.address = host, ctypes.c_uint64()
        call("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(host.nbytes))
        call("cuMemcpyHtoD_v2", self.address, host.ctypes, ctypes.c_size_t(host.nbytes))

    def read(self):
        call("cuMemcpyDtoH_v2", self.host.ctypes, self.address, ctypes.c_size_t(self.host.nbytes))
        return self.host

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return self.moved(self.host.__dlpack__(), b"dltensor", 0)

    def moved(self, capsule, name, offset):
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        head = Head.from_address(pointer(capsule, name) + offset)
        head.data, head.device_type = self.address.value, CUDA
        return capsule


class Versioned(DeviceArray):
    copy = None  # What it does, whatever it is asked.

    def __dlpack__(self, *, stream, max_version, copy=None):
        self.asked = stream, copy
        capsule = self.host.__dlpack__(max_version=max_version, copy=self.copy)
        return self.moved(capsule, b"dltensor_versioned", 32)


def empty(shape, dtype):
    return DeviceArray(np.zeros(shape, dtype))


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setenv("DETFUSE_CUDA_DRIVER", str(SIMULATOR))
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    call("cuStreamCreate", ctypes.byref(stream), NON_BLOCKING)
    yield stream
    call("cuCtxPopCurrent_v2", ctypes.byref(context))


def test_work_is_queued_on_the_callers_stream(stream):
    model = detfuse.compile(
        b"graph @g(%x: f32[n,4]) {\n %y = relu(%x)\n return %y\n}", arch="sm_75"
    )
    x = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
    (y,) = model.run([DeviceArray(x)], stream=stream.value)
    assert set(DeviceArray.streams) == {stream.value} and not y.read().any()
    call("cuStreamSynchronize", stream)
    assert np.array_equal(y.read(), x.clip(0))
    assert np.array_equal(model(DeviceArray(-x)).read(), (-x).clip(0))
    with pytest.raises(ValueError, match="input 0 is on GPU 0"):
        model.run([DeviceArray(x)], [np.empty_like(x)])


def test_versioned_capsules_are_asked_for_and_their_flags_heeded(stream):
    model = detfuse.compile(b"graph @g(%x: f32[3]) { %y = neg(%x) return %y }", arch="sm_75")
    x, y = Versioned(np.broadcast_to(np.ones(3, np.float32), 3)), Versioned(np.zeros(3, np.float32))
    model.run([x], [y], stream.value)
    call("cuStreamSynchronize", stream)
    assert y.read().tolist() == [-1] * 3
    assert x.asked == (stream.value, None) and y.asked == (stream.value, False)
    with pytest.raises(TypeError, match="output 0 is not a writable"):
        model.run([y], [x])
    y.copy = True
    with pytest.raises(TypeError, match="output 0 was exported as a copy"):
        model.run([x], [y])


class Sliceable(DeviceArray):
    def __getitem__(self, index):
        return self.read()[index]


def test_a_count_is_waited_for_unless_the_caller_reads_it_later(stream):
    text = b"graph @g(%x: f32[n]) { %y = nonzero(%x) {count=k} return %y }"
    model, x = detfuse.compile(text, arch="sm_75"), DeviceArray(np.float32([0, 2, 0, 3]))
    room = Sliceable(np.zeros((4, 1), np.int64))
    assert model.run([x], [room], stream.value, wait=False)[0] is room and not room.read().any()
    assert model.result_shapes() == [(2, 1)] and room.read()[:2].tolist() == [[1], [3]]
    for values, places in [([4, 0, 5, 6], [[0], [2], [3]]), ([0] * 4, [])]:
        (y,) = model.run([DeviceArray(np.float32(values))], [room], stream.value)
        assert y.tolist() == places
    with pytest.raises(TypeError, match="DeviceArray cannot be sliced"):
        model.run([x], stream=stream.value)


def test_an_index_that_the_device_finds_out_of_range_is_an_error(stream):
    text = b"graph @g(%x: f32[3], %at: i64[2]) { %y = gather(%x, %at) return %y }"
    model = detfuse.compile(text, arch="sm_75")
    inputs = [DeviceArray(np.float32([5, 6, 7])), DeviceArray(np.int64([0, 3]))]
    with pytest.raises(detfuse.InvalidError, match="out of range"):
        model.run(inputs, stream=stream.value)
    model.run(inputs, stream=stream.value, wait=False)
    with pytest.raises(detfuse.InvalidError, match="out of range"):
        model.result_shapes()
