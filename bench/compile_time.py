"""Times `detfuse compile` cold and from the cache: `compile_time.py DETFUSE MODEL [FLAGS...]`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time


def milliseconds(command: list[str], folder: str) -> float:
    start = time.perf_counter()
    env = os.environ | {"DETFUSE_CACHE_DIR": folder}
    subprocess.run(
        [*command, "-o", f"{folder}/kernels"], env=env, check=True, stdout=subprocess.DEVNULL
    )
    return (time.perf_counter() - start) * 1000


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    pairs = []
    for _ in range(9):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append(
                [milliseconds([sys.argv[1], "compile", *sys.argv[2:]], cache) for _ in range(2)]
            )
    cold, cached = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{cold:.0f} ms cold and {cached:.0f} ms from the cache: medians of {len(pairs)} processes"
    )
