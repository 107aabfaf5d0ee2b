"""The kit's isolation of tests, and its limits on what it returns."""

import os
import sys
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "kit"), str(ROOT / "bench")]

from report import Report, Section  # noqa: E402
from suites import Pytest, Suite  # noqa: E402

TESTS = """
import os, time, pytest
poisoned = []
def test_first(): assert not poisoned
def test_hangs(): time.sleep(1000)
def test_second(): assert not poisoned
def test_is_killed(): os.kill(os.getpid(), 9)
def test_skips(): pytest.skip()
def test_poisons():
    poisoned.append(1)
    raise RuntimeError("an illegal address")
@pytest.mark.parametrize("text", ["a b", "c::d[e]"])
def test_last(text): assert not poisoned
"""


def test_a_hang_a_kill_or_a_poisoned_process_costs_only_its_own_test(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "kit"))
    (tmp_path / "test_it.py").write_text(TESTS)
    runner, section = Pytest(tmp_path, [tmp_path]), Section(tmp_path)
    Suite(runner, section, 8, time.monotonic() + 300).run(runner.tests(60), 100)
    assert section.verdict == "FAILED: 4 passed, 3 failed, 1 skipped"
    assert section.summary.splitlines() == [
        "- `test_it.py::test_hangs`: FAILED: it hung for 8 s",
        "- `test_it.py::test_is_killed`: FAILED: it was killed by signal 9",
        "- `test_it.py::test_poisons`: FAILED: it failed",
    ]
    assert "an illegal address" in section.details


def test_a_flood_of_output_spares_the_tables_and_fits_the_limits(tmp_path):
    (work := tmp_path / "work").mkdir()
    report = Report(tmp_path / "report.md", tmp_path / "all.tar.gz", work)
    for step in ("tests", "bench"):
        report.add(step)
    tests = report.sections["tests"]
    tests.verdict, tests.summary, tests.details = "FAILED", "- a test\n" * 9999, "why\n" * 9999
    (work / "tests/tests.log").write_bytes(os.urandom(17 << 20))
    (work / "bench/tables.md").write_text("| a | 1.5x |\n")
    report.save()
    said = report.digest()
    assert len(said) < 12_000 and said.endswith("| a | 1.5x |")
    assert "- a test" in said and "| tests | FAILED |" in said
    assert report.archive.stat().st_size <= 16 << 20
    with tarfile.open(report.archive) as archive:
        assert archive.extractfile("bench/tables.md").read() == b"| a | 1.5x |\n"
