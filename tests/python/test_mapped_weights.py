"""A CPU artifact's weights stay in its file, so what befalls that file must not spoil a result."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import detfuse

X = np.ones((1, 512, 1, 1), np.float32)


def save(path, weight, arch=()):
    text = f"""graph @g(%x: f32[1,512,h,w]) {{
      %w = constant {weight} : f32[4096,512,1,1]  %y = conv(%x, %w)  return %y }}"""
    detfuse.compile(text.encode(), device="auto" if arch else "cpu", arch=arch).save(path)
    return path


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "model.dfa", 0.5)


def kilobytes(file, field):
    entry = Path("/proc/self/smaps").read_text().split(f"{file}\n")[1]
    return int(entry.split(f"{field}:")[1].split()[0])


def test_a_run_reads_them_from_the_mapping(file):
    model = detfuse.compile(file)
    assert kilobytes(file, "Rss") < 4096
    assert (model(X) == 256).all()
    assert kilobytes(file, "Rss") >= 8192 and kilobytes(file, "Anonymous") == 0


def test_the_plans_that_do_not_run_take_no_memory(tmp_path):
    def heap():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    file = save(tmp_path / "all.dfa", 0.5, ["sm_80", "aarch64", "portable"])
    before, model = heap(), detfuse.compile(file, device="cpu")
    assert heap() - before < 4096 and kilobytes(file, "Rss") < 6000
    assert (model(X) == 256).all()


def test_a_plan_for_a_gpu_does_not_need_its_file_again(tmp_path):
    file = save(tmp_path / "gpu.dfa", 0.5, "sm_80")
    model = detfuse.compile(file, device="sim")
    os.truncate(file, 0)
    assert (model(X) == 256).all()


@pytest.mark.parametrize("change", ["replace", "remove", "touch", "copy the same"])
def test_a_file_that_keeps_its_bytes_or_is_renamed_over_goes_on_working(file, change):
    model = detfuse.compile(file)
    {
        "replace": lambda: save(file, 2),
        "remove": file.unlink,
        "touch": file.touch,
        "copy the same": lambda: file.write_bytes(file.read_bytes()),
    }[change]()
    assert (model(X) == 256).all()


@pytest.mark.parametrize("change", ["copy another", "cut"])
def test_one_that_is_written_over_is_an_error_and_no_other_answer(file, change, tmp_path):
    model, other = detfuse.compile(file), save(tmp_path / "other.dfa", 2)
    model(X)
    shutil.copy(other, file) if change == "copy another" else os.truncate(file, 100)
    for use in (lambda: model(X), lambda: model.save(other)):
        with pytest.raises(detfuse.DamagedError, match="was written over"):
            use()
