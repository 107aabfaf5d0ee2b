"""Options, the log, threads and the package."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import pytest
from cli_harness import assert_close, node
from provider_harness import Pair, conv, image, needs_provider, on_images, settings, two_stages

import detfuse.ort

pytestmark = needs_provider


def test_the_library_registers_by_its_path():
    use = """if True:
        import detfuse, onnxruntime as ort
        ort.register_execution_provider_library("any name", detfuse.ort.library_path())
        print([it.ep_name for it in ort.get_ep_devices()], list(detfuse.ort.devices()))
        ort.unregister_execution_provider_library("any name")"""
    env = os.environ | {"DETFUSE_CUDA_DRIVER": "none"}
    said = subprocess.check_output([sys.executable, "-c", use], env=env, text=True)
    assert "'detfuse'] ['cpu']" in said


def test_a_large_image_pins_no_workspace():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    pool = node("MaxPool", "b", "y", kernel_shape=[8, 8], strides=[8, 8])
    proto = on_images([conv("x", "a"), conv("a", "b"), pool])
    session = detfuse.ort.session(proto.SerializeToString(), "cpu", settings())
    small, large = image(), image(1100, 1100)
    session.run(None, small)
    before = resident()
    session.run(None, large)
    assert resident() > before + 60e6
    for _ in range(130):
        session.run(None, small)
    assert resident() < before + 30e6


def test_it_exports_its_two_entries_alone():
    words = ["nm", "-D", "--defined-only", "-j", detfuse.ort.library_path()]
    assert subprocess.check_output(words, text=True).split() == [
        "CreateEpFactories",
        "ReleaseEpFactory",
    ]


def test_the_log_tells_what_was_taken_and_why_the_rest_was_not(capfd):
    options = settings()
    options.log_severity_level = 1
    ran = Pair(two_stages(), session_options=options, exclude=["head/*"]).check(image()).ran()
    said = capfd.readouterr().err
    assert ran["detfuse"] == 1 and ran["Conv"] == 1
    assert 'left Conv node "head/conv": it is excluded' in said
    assert 'left Atan node "gate": it is not supported' in said
    assert 'took part 0, of 3 nodes from "stem/conv"' in said


def test_an_exclusion_that_matches_nothing_is_logged_with_near_names(capfd):
    assert "detfuse" not in Pair(two_stages(), exclude="haed/*").check(image()).ran()
    assert '"head/conv"' in capfd.readouterr().err


def test_nodes_to_keep_in_fp32_may_be_in_any_part(capfd):
    assert Pair(two_stages(), keep_fp32=["head/*", "gate"]).check(image()).ran()["detfuse"] == 2
    assert "detfuse" not in Pair(two_stages(), keep_fp32="haed/*").check(image()).ran()
    assert 'no node to keep in fp32 matches "haed/*"' in capfd.readouterr().err


def test_a_part_that_does_not_compile_stays(capfd, monkeypatch):
    monkeypatch.setenv("DETFUSE_LLVM", "missing.so")
    assert "detfuse" not in Pair(two_stages()).check(image()).ran()
    assert "compiling for the CPU needs LLVM" in capfd.readouterr().err


def test_a_map_for_a_part_that_stays_keeps_its_layout(tmp_path):
    (tmp_path / "part1").write_text("in the way of a dump")
    ran = Pair(two_stages(), dump_dir=tmp_path).check(image()).ran()
    assert ran["detfuse"] == 1 and ran["Conv"] == 1


def test_cache_and_dump_folders(tmp_path):
    Pair(two_stages(), cache_dir=tmp_path / "cache", dump_dir=tmp_path / "dump", disable="fuse")
    assert list(tmp_path.glob("cache/*.dfkernel"))
    assert {it.parent.name for it in tmp_path.glob("dump/*/*.dfir")} == {"part0", "part1"}


@pytest.mark.parametrize(
    "option,value,words",
    [
        ("precison", "fp16", "there are precision"),
        ("precision", "fp8", "fp32, tf32"),
        ("greedy", "very", "neither 0 nor 1"),
        ("threads", "-1", "from 0 to"),
        ("tuning", "missing.json", "missing.json"),
    ],
)
def test_a_bad_option_fails_the_session(option, value, words):
    with pytest.raises(Exception, match=f'option "{option}".*{words}'):
        Pair(two_stages(), **{option: value})


def test_a_device_that_is_not_there():
    with pytest.raises(detfuse.UnavailableError, match="there are cpu"):
        Pair(two_stages(), "cuda:99")


def test_concurrent_runs_of_different_sizes():
    pair = Pair(two_stages())
    images = [image(20 + i, 50 - i) for i in range(8)]
    expected = [pair.alone.run(None, it)[0] for it in images]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: pair.ours.run(None, images[i % 8])[0], range(200))
        for i, got in enumerate(results):
            assert_close(got, expected[i % 8])


def test_it_starts_no_thread_beside_the_sessions():
    def threads():
        return set(os.listdir("/proc/self/task"))

    options, proto = onnxruntime.SessionOptions(), two_stages().SerializeToString()
    options.intra_op_num_threads = 3
    detfuse.ort.session(proto).run(None, image())  # ONNX Runtime may start some once.
    before = threads()
    session = detfuse.ort.session(proto, session_options=options, threads=8)
    session.run(None, image(64, 64))
    assert len(threads() - before) == 2
