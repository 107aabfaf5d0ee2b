"""A built simulator, and a Driver API program whose kernel races in shared memory."""

import os
import sys
from pathlib import Path

PROGRAM = '''
import ctypes as c, sys
PTX = b""".version 7.0
.target sm_80
.address_size 64
.visible .entry k() {
  .reg .b32 t;
  .reg .pred first;
  .shared .b32 word;
  mov.u32 t, %tid.x;
  setp.eq.u32 first, t, 0;
  @first st.shared.b32 [word], t;
  ld.shared.b32 t, [word];
  ret;
}"""
cu = c.CDLL("libcuda.so.1")
context, module, kernel, report = c.c_void_p(), c.c_void_p(), c.c_void_p(), c.c_char_p()
cu.cuInit(0)
cu.cuDevicePrimaryCtxRetain(c.byref(context), 0)
cu.cuCtxSetCurrent(context)
cu.cuModuleLoadData(c.byref(module), PTX)
cu.cuModuleGetFunction(c.byref(kernel), module, b"k")
cu.cuLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, None, None, None)
cu.cuGetErrorString(cu.cuCtxSynchronize(), c.byref(report))
sys.exit(report.value.decode())
'''

Path("build-sim").mkdir()
Path("build-sim/libdetfuse_sim.so").symlink_to(os.environ["SIMULATOR"])
Path("your_program").write_text(f"#!{sys.executable}{PROGRAM}")
Path("your_program").chmod(0o755)
