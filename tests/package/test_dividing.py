"""A host that divides a model gets outputs of unknown length only if it asks for them."""

import subprocess

import numpy as np
from cli_harness import BUILD, ROOT, model, node, noise

HOST = r"""
#include <detfuse/detfuse.h>
#include <stdio.h>

int main(void) {
  static char bytes[1 << 16];
  const size_t size = fread(bytes, 1, sizeof bytes, stdin);
  for (int counts = 0; counts < 2; ++counts) {
    detfuse_division_options options = {.size = sizeof options, .counts = counts};
    detfuse_division* division;
    if (detfuse_divide(bytes, size, &options, &division)) return 1;
    printf("%zu ", detfuse_division_part(division, 0)->node_count);
    detfuse_division_release(division);
  }
}
"""


def test_a_count_stays_with_a_host_that_did_not_ask(tmp_path):
    (tmp_path / "host.c").write_text(HOST)
    flags = [f"-I{ROOT}/api/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-ldetfuse"]
    subprocess.run(["gcc", tmp_path / "host.c", *flags, "-o", tmp_path / "host"], check=True)
    nodes = [node("Conv", "x,w", "c"), node("Greater", "c,least", "mask"), node("NonZero", "mask")]
    weights = {"w": noise(8, 8, 3, 3), "least": np.float32(2)}
    proto = model(nodes, {"x": noise(1, 8, 9, 9)}, weights)
    sizes = subprocess.check_output(tmp_path / "host", input=proto.SerializeToString())
    assert sizes.split() == [b"2", b"3"]
