"""pip's two ways in, into clean environments. Each builds the committed `main` again."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import importlib.metadata, sys, numpy, detfuse
text = b"graph @g(%x: f32[n,4,h,w]) {\\n %y = max_pool(%x) {kernel=[2,2]}\\n return %y\\n}"
for device in ("cpu", "sim"):
    assert detfuse.compile(text, device=device)(numpy.ones((1, 4, 3, 3), "f")).sum() == 16
assert "detfuse" in importlib.metadata.entry_points(group="torch_dynamo_backends").names
"""


@pytest.mark.skipif("DETFUSE_TEST_FETCH" not in os.environ, reason="builds detfuse a second time")
@pytest.mark.parametrize("as_wheel", [True, False])
def test_pip_installs_it(as_wheel, tmp_path):
    env = {key: it for key, it in os.environ.items() if not key.startswith(("DETFUSE", "PYTHON"))}

    def call(*words):
        return subprocess.check_output(words, cwd=tmp_path, env=env, text=True)

    call(sys.executable, "-m", "venv", "clean")
    source = f"detfuse[cuda] @ git+file://localhost{ROOT}"
    if as_wheel:
        call("clean/bin/pip", "wheel", "--no-deps", source)
        source = f"{next(tmp_path.glob('detfuse-*.whl'))}[cuda]"
    call("clean/bin/pip", "install", source)
    call("clean/bin/python", "-c", USE)
    assert "roi_align" in call("clean/bin/detfuse", "ops")
