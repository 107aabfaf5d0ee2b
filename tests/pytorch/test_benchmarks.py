"""The benchmarks give no false figure, and keep the others when a kernel fails."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import limits
import numpy as np
import pytest
import race
import torch
import whole
from contender import ARTIFACT, OPENVINO, ORT, OURS
from torch import nn
from torch_harness import conv

import detfuse.torch
from detfuse.torch.options import Options

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()


def test_a_model_that_did_not_compile_gets_no_time():
    model, x = nn.Sequential(conv(), nn.ReLU()).eval(), torch.randn(1, 8, 5, 5)
    good, bad = detfuse.torch.optimize(model), detfuse.torch.optimize(model)
    good(x)
    whole.require_compiled("good", good)
    refusing = mock.patch.object(Options, "compile", side_effect=detfuse.Error("no NVRTC"))
    with refusing, pytest.warns(match="no NVRTC"):
        bad(x)
    with pytest.raises(SystemExit, match="did not compile 0: .*no NVRTC"):
        whole.require_compiled("bad", bad)


def test_kernels_that_fault_are_named_and_every_figure_is_kept(tmp_path):
    simulator = {"NAME": "A renamed simulator", "DEVICES": "90", "FAULT": "wgmma"}
    env = {f"DETFUSE_SIM_{name}": value for name, value in simulator.items()}
    env["DETFUSE_CUDA_DRIVER"] = str(BUILD / "libdetfuse_sim.so")
    env["DETFUSE_CACHE_DIR"] = str(tmp_path / "cache")
    script = """
import gpu
gpu.Bench.time_compiled_peers = lambda *_: None  # torch.compile takes minutes.
gpu.main()"""
    flags = [BUILD / "detfuse", "--small", "--workload=rpn_head", f"--out={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-c", script, *flags],
        cwd=ROOT / "bench",
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "- FAILED: wgmma-" in done.stdout, done
    row = json.loads((tmp_path / "figures.json").read_text())["rpn_head"]
    assert set(row["ours"]) == {"tuned", "untuned", "without wgmma"} and row["target"] == 1.3
    assert set(row["peers"]) == {"eager", "cuDNN fused", "ONNX Runtime"}
    assert all(len(it["times"]) == 2 for it in [*row["ours"].values(), *row["peers"].values()])
    assert len((tmp_path / "conv-shapes.jsonl").read_text().splitlines()) == 3
    log = [json.loads(it) for it in (tmp_path / "candidates.jsonl").read_text().splitlines()]
    assert {it["candidate"].partition("-")[0] for it in log if "measured_us" in it} == {"mma"}
    # They were tuned with `--disable conv_wgmma`, and the winners of part of a field are not kept.
    assert json.loads((tmp_path / "tuning.json").read_text())["gpus"] == {}


TWO_CONVS = """
import sys, torch, warnings, detfuse.torch
warnings.filterwarnings("error", "detfuse")
model = torch.nn.Sequential(*(torch.nn.Conv2d(64 * n, 64 * n + 64, 3) for n in (1, 2))).eval()
rules = [it.removeprefix("--disable=") for it in sys.argv[2:]]
fast = detfuse.torch.optimize(model, precision="fp16", simulate="sm_90a", disable=rules)
x = torch.randn(1, 64, 12, 12)
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=0)
print("| a figure |")
"""


@pytest.mark.parametrize(("earlier", "lost"), [(0, 2), (5, 1), (6, 0)])
def test_a_whole_model_keeps_its_figure_when_kernels_fault(tmp_path, monkeypatch, earlier, lost):
    monkeypatch.syspath_prepend(ROOT / "kit")
    import steps

    monkeypatch.setenv("DETFUSE_SIM_FAULT", "wgmma")
    monkeypatch.setenv("DETFUSE_CACHE_DIR", str(tmp_path / "cache"))
    for step in ("bench", "detectors"):
        (tmp_path / step).mkdir()
    (tmp_path / "bench" / steps.CASUALTIES).write_text(json.dumps(["wgmma-64x64"] * earlier))
    (script := tmp_path / "script.py").write_text(TWO_CONVS)
    section = steps.Section(tmp_path / "detectors")
    steps.time_past_failures(script, ["--device=sim"], section, time.monotonic() + 300)
    assert section.summary.endswith("| a figure |"), section.details
    assert (section.summary.count("- FAILED: wgmma-"), section.failed) == (lost, lost > 0)
    assert ("With --disable conv_wgmma" in section.summary) == (earlier > 0)


def test_a_race_gives_every_figure_and_leaves_out_a_peer_that_fails(tmp_path):
    (tmp_path / "inputs").mkdir()
    x = torch.randn(1, 8, 5, 5)
    np.save(tmp_path / "inputs/x.npy", x.numpy())
    torch.onnx.export(conv(), (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=False)
    env = os.environ | {"DETFUSE_CACHE_DIR": str(tmp_path / "cache")}
    peers = [ORT, "PyTorch"]  # It knows only the workloads.
    found = race.Track(tmp_path, tmp_path, 1, env).race(peers, peers, seconds=0, starts=1)
    assert found.rivals == [ORT] and found.right()
    assert {who: len(it) for who, it in found.rounds.items()} == {OURS: 5, ARTIFACT: 5, ORT: 5}
    assert all(found.start(who, "peak_bytes") > 2**20 for who in (OURS, ARTIFACT, ORT))


def test_a_gain_is_over_the_faster_peer_round_by_round():
    rounds = {OURS: [1.0, 2.0, 10.0], ORT: [3.0, 9.0, 30.0], OPENVINO: [2.0, 8.0, 20.0]}
    assert race.Race([ORT, OPENVINO], rounds).gain() == 2
    assert race.Race([ORT], rounds).gain() == 3


def test_detections_may_change_places_but_not_scores():
    wanted = np.array([[600, 0.9], [300, 0.5], [100, 0.5]])
    assert race.error(wanted[[0, 2, 1]], wanted) == 0
    assert race.error(wanted + [0, 0.01], wanted) == pytest.approx(0.01)
    assert race.error(wanted[:2], wanted) == race.error(wanted * np.nan, wanted) == np.inf
    assert not race.Race([], errors={OURS: 1e-3, OPENVINO: np.inf}).right()


def test_a_kernel_is_held_to_the_nearer_of_its_limits():
    peaks = limits.Peaks(fp32=100, int8=400, copy={10**5: 200, 10**7: 20})
    row = {"name": "k0_conv_packed", "ops": ["conv"], "ms": 2, "flops": 1e8, "integer_flops": 0}
    for change, share in [({}, 0.5), ({"integer_flops": 1e8}, 0.125), ({"bytes": 3e7}, 0.75)]:
        kernel = limits.Kernel.of(row | {"bytes": 1e6} | change, peaks)
        assert limits.share_of_limit([kernel]) == pytest.approx(share)
