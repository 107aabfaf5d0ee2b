"""Eight threads share one plan of the runtime library, under ThreadSanitizer."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DETFUSE_BUILD", ROOT / "build")).resolve()


def test_no_race(tmp_path):
    model = tmp_path / "model.dfir"
    model.write_text(re.search(r'R"\((.*?)\)";', (ROOT / "tests/api/host.h").read_text(), re.S)[1])
    flags = ["--arch=sm_80,sm_90a", "--precision=fp16", "-o", tmp_path]
    subprocess.run([BUILD / "detfuse", "compile", model, *flags], check=True)
    # GCC's ThreadSanitizer cannot place its shadow memory under wide address randomisation.
    words = ["setarch", "-R", BUILD / "detfuse_threads", tmp_path / "model.dfa"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "72\n", "")
