// A CUDA driver with one sm_80 GPU that does nothing, so that only the host's own work is timed.
#include "runtime/cuda/driver.h"

namespace cu = detfuse::cu;

#define EXPORT extern "C" [[gnu::visibility("default")]] int

EXPORT cuDriverGetVersion(int* version) { return *version = 13000, 0; }
EXPORT cuDeviceGetCount(int* count) { return *count = 1, 0; }
EXPORT cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == cu::kComputeCapabilityMajor ? 8 : 0, 0;
}
EXPORT cuMemAlloc_v2(cu::Address* address, size_t bytes) {
  static cu::Address next = 1 << 20;
  return *address = std::exchange(next, next + (bytes / 256 + 1) * 256), 0;
}
EXPORT cuGraphInstantiateWithFlags(uintptr_t* executable) { return *executable = 1, 0; }

// The table would define those again.
#define cuDriverGetVersion Unused1
#define cuDeviceGetCount Unused2
#define cuDeviceGetAttribute Unused3
#define cuMemAlloc_v2 Unused4
#define cuGraphInstantiateWithFlags Unused5
#define SUCCEED(name, ...) \
  EXPORT name() { return 0; }
DETFUSE_DRIVER_FUNCTIONS(SUCCEED)
