"""On the simulator or, with DETFUSE_TEST_DEVICE=cuda, on a GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from cli_harness import BUILD, DEVICE, assert_close, exported, node, noise
from provider_harness import Pair, conv, image, needs_provider, on_images, settings, two_stages

import detfuse.ort

pytestmark = needs_provider
STREAMS = BUILD / "libstream_provider.so"


def run_two_stages(precision):
    last = list(detfuse.ort.devices())[-1]
    pair = Pair(two_stages(), last, precision=precision)
    for size in [(9, 11), (20, 17), (9, 11)]:
        pair.check(image(*size), 1e-4 if precision == "fp32" else 1e-2)
    return pair.ran()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_map_stays_on_the_device_between_parts(apart, precision):
    ran = apart(run_two_stages, precision)
    assert ran["Atan"] == 1 and ran["Conv"] == 0 and ran["MemcpyToHost"] <= 1


def device_bytes_in_turn():
    session = detfuse.ort.session(two_stages().SerializeToString(), "cuda:0", settings())
    driver, context = ctypes.CDLL(BUILD / "libdetfuse_sim.so"), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)

    def after(*images):
        for it in images:
            session.run(None, it)
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return total.value - free.value

    small, large = image(2, 2), image(48, 48)
    return after(small), after(large), after(*[small] * 60), after(*[small] * 70)


@pytest.mark.skipif(DEVICE == "cuda", reason="it asks the simulator")
def test_a_large_images_memory_goes_back_after_a_run_of_small_ones(apart):
    first, peak, soon, later = apart(device_bytes_in_turn)
    assert later < 2 * first < peak == soon


def error_at(precision):
    pair = Pair(two_stages(), "cuda", **({"precision": precision} if precision else {}))
    got, expected = (it.run(None, image())[0] for it in (pair.ours, pair.alone))
    return abs(got - expected).max() / abs(expected).max()


def test_the_default_is_tf32_as_for_the_cuda_provider(apart):
    assert apart(error_at, "fp32") < 1e-5 < apart(error_at, None) == apart(error_at, "tf32") < 1e-2


def test_the_variable_that_turns_tf32_off_in_cudnn_does_so_here(apart, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert apart(error_at, None) < 1e-5 < apart(error_at, "tf32")


def run_pooler():
    path, inputs, _ = exported("torchvision_pooler.traced")
    pair = Pair(path, "cuda", settings(disable_cpu_ep_fallback="1"))
    return pair.check(inputs).check(inputs | {"boxes0": inputs["boxes0"][:0]}).ran()


def test_a_pooler_with_and_without_boxes(apart):
    assert apart(run_pooler) == {"detfuse": 1}


def run_what_the_plan_must_not():
    """The map `r` comes channels-last to a part that falls back on the host."""
    proto = two_stages()
    proto.graph.node[-1].output[0] = "head"
    proto.graph.node.append(node("MaxPool", "head", kernel_shape=[3, 3], strides=[2, 2]))
    ran = Pair(proto, "cuda", precision="fp32").check(image(2, 2)).check(image()).ran()

    weight = {"w": noise(16, 16, 3, 3, seed=1)}
    pair = Pair(on_images([conv("x", "y")], more=weight), "cuda", precision="fp32")
    binding, expected = pair.ours.io_binding(), pair.alone.run(None, image())[0]
    state = onnxruntime.OrtValue.ortvalue_from_numpy(image()["x"])
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    pair.ours.run_with_iobinding(binding)
    assert_close(np.array(state.numpy()), expected)
    return ran["detfuse"], pair.check(image() | weight).ran()["detfuse"]


def test_a_tiny_map_a_replaced_weight_and_a_state(apart):
    assert apart(run_what_the_plan_must_not) == (2, 1)


def run_on_the_sessions_streams():
    onnxruntime.register_execution_provider_library("streams", str(STREAMS))
    options, proto = settings(), two_stages()
    options.add_provider_for_devices([detfuse.ort.devices()["cuda:0"]], {"precision": "fp32"})
    lender = [it for it in onnxruntime.get_ep_devices() if it.ep_name == "streams"]
    options.add_provider_for_devices(lender, {})
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, enable_fallback=0)
    alone, images = Pair(proto).alone, [image(5 + i % 3, 7) for i in range(12)]
    with ThreadPoolExecutor(3) as pool:
        for it, got in zip(images, pool.map(lambda x: session.run(None, x), images), strict=True):
            assert_close(got[0], alone.run(None, it)[0])
    return ctypes.c_int.in_dll(ctypes.CDLL(STREAMS), "streams_made").value


@pytest.mark.skipif(DEVICE == "cuda" or not STREAMS.exists(), reason="it needs the stand-in")
def test_work_goes_to_the_streams_of_another_provider(apart):
    """Those do not wait for the default stream, so a kernel there would miss its inputs."""
    assert apart(run_on_the_sessions_streams) >= 1
