"""A simulator that passes for a GPU, so that `--tune` records times, and a cache of its own."""

import os
import shutil
from pathlib import Path

from blocks import ROOT

os.environ["DETFUSE_SIM_NAME"] = "A renamed simulator"
os.environ["DETFUSE_SIM_L2_BYTES"] = "65536"  # `bench` fills the L2 cache, which is slow here.
os.environ["DETFUSE_CACHE_DIR"] = str(Path("cache").resolve())
Path("bench").mkdir()
for script in ("cost_model.py", "markdown.py"):
    shutil.copy(ROOT / "bench" / script, "bench")
