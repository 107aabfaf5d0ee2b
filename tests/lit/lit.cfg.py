"""Pass tests. Each file splits into graphs, and each graph is its own FileCheck input."""

import os
from pathlib import Path

import lit.formats

here = Path(__file__).parent
build = Path(os.environ.get("DETFUSE_BUILD", here.parents[1] / "build")).resolve()
config = globals()["config"]  # lit provides it.

config.name = "detfuse"
config.suffixes = [".dfir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(here)
config.test_exec_root = str(build / "lit")
config.environment["PATH"] = os.pathsep.join(
    [str(build), "/usr/lib/llvm-19/bin", os.environ["PATH"]]
)
config.environment["DETFUSE_NVRTC"] = os.environ.get("DETFUSE_NVRTC", "")

# `%check NAME VERB FLAGS...` runs a verb on the part called NAME and checks it against that part.
config.substitutions += [
    (r"%check (\S+) (.*)", r"split-file %s %t && detfuse \2 %t/\1.dfir | FileCheck %t/\1.dfir"),
    (
        r"%refuse (\S+) (.*)",
        r"split-file %s %t && not detfuse \2 %t/\1.dfir 2>&1 | FileCheck %t/\1.dfir",
    ),
]
