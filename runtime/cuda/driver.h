// The CUDA Driver API, opened at run time so that nothing here needs CUDA to build or start.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"

namespace detfuse {

namespace cu {

using Result = int;
using Address = uint64_t;
using Context = struct ContextHandle*;
using Module = struct ModuleHandle*;
using Function = struct FunctionHandle*;
using Stream = struct StreamHandle*;
using Event = struct EventHandle*;
using Graph = struct GraphHandle*;
using GraphNode = struct GraphNodeHandle*;
using GraphExec = struct GraphExecHandle*;

struct alignas(64) TensorMap {
  uint64_t opaque[16];
  bool operator==(const TensorMap&) const = default;
};

struct KernelNodeParameters {
  Function function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  void *kernel, *context;
};

struct MemsetNodeParameters {
  Address address;
  size_t pitch;
  unsigned value, element_bytes;
  size_t width, height;
};

inline constexpr Result kStubLibrary = 34;
inline constexpr Result kInvalidImage = 200;
inline constexpr Result kInvalidSource = 300;
inline constexpr Result kNoBinaryForGpu = 209;
inline constexpr Result kUnsupportedPtxVersion = 222;
inline constexpr int kClockRate = 13;  // Device attributes.
inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kMemoryClockRate = 36;
inline constexpr int kMemoryBusWidth = 37;
inline constexpr int kL2CacheBytes = 38;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kMaxDynamicSharedBytes = 8;  // A function attribute.
inline constexpr unsigned kEventWithoutTiming = 2;

}  // namespace cu

// Each name is the exported symbol. `cuda.h` adds the `_v2` by macro; without it these would be
// the 32-bit functions of the same names.
#define DETFUSE_DRIVER_FUNCTIONS(X)                                                             \
  X(cuInit, unsigned)                                                                           \
  X(cuDriverGetVersion, int*)                                                                   \
  X(cuGetErrorName, cu::Result, const char**)                                                   \
  X(cuGetErrorString, cu::Result, const char**)                                                 \
  X(cuDeviceGetCount, int*)                                                                     \
  X(cuDeviceGet, int*, int)                                                                     \
  X(cuDeviceGetName, char*, int, int)                                                           \
  X(cuDeviceGetAttribute, int*, int, int)                                                       \
  X(cuDevicePrimaryCtxRetain, cu::Context*, int)                                                \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                          \
  X(cuCtxPushCurrent_v2, cu::Context)                                                           \
  X(cuCtxPopCurrent_v2, cu::Context*)                                                           \
  X(cuCtxGetCurrent, cu::Context*)                                                              \
  X(cuCtxGetDevice, int*)                                                                       \
  X(cuStreamGetCtx, cu::Stream, cu::Context*)                                                   \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                    \
  X(cuMemAlloc_v2, cu::Address*, size_t)                                                        \
  X(cuMemFree_v2, cu::Address)                                                                  \
  X(cuMemcpyHtoDAsync_v2, cu::Address, const void*, size_t, cu::Stream)                         \
  X(cuMemcpyDtoHAsync_v2, void*, cu::Address, size_t, cu::Stream)                               \
  X(cuMemcpyDtoDAsync_v2, cu::Address, cu::Address, size_t, cu::Stream)                         \
  X(cuMemsetD32Async, cu::Address, unsigned, size_t, cu::Stream)                                \
  X(cuModuleLoadData, cu::Module*, const void*)                                                 \
  X(cuModuleUnload, cu::Module)                                                                 \
  X(cuModuleGetFunction, cu::Function*, cu::Module, const char*)                                \
  X(cuFuncSetAttribute, cu::Function, int, int)                                                 \
  X(cuLaunchKernel, cu::Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,   \
    unsigned, cu::Stream, void**, void**)                                                       \
  X(cuTensorMapEncodeTiled, cu::TensorMap*, int, unsigned, cu::Address, const int64_t*,         \
    const int64_t*, const int*, const int*, int, int, int, int)                                 \
  X(cuTensorMapEncodeIm2col, cu::TensorMap*, int, unsigned, cu::Address, const int64_t*,        \
    const int64_t*, const int*, const int*, unsigned, unsigned, const int*, int, int, int, int) \
  X(cuGraphCreate, cu::Graph*, unsigned)                                                        \
  X(cuGraphDestroy, cu::Graph)                                                                  \
  X(cuGraphAddKernelNode_v2, cu::GraphNode*, cu::Graph, const cu::GraphNode*, size_t,           \
    const cu::KernelNodeParameters*)                                                            \
  X(cuGraphAddMemsetNode, cu::GraphNode*, cu::Graph, const cu::GraphNode*, size_t,              \
    const cu::MemsetNodeParameters*, cu::Context)                                               \
  X(cuGraphInstantiateWithFlags, cu::GraphExec*, cu::Graph, uint64_t)                           \
  X(cuGraphExecKernelNodeSetParams_v2, cu::GraphExec, cu::GraphNode,                            \
    const cu::KernelNodeParameters*)                                                            \
  X(cuGraphExecDestroy, cu::GraphExec)                                                          \
  X(cuGraphLaunch, cu::GraphExec, cu::Stream)                                                   \
  X(cuStreamIsCapturing, cu::Stream, int*)                                                      \
  X(cuStreamSynchronize, cu::Stream)                                                            \
  X(cuStreamWaitEvent, cu::Stream, cu::Event, unsigned)                                         \
  X(cuEventCreate, cu::Event*, unsigned)                                                        \
  X(cuEventRecord, cu::Event, cu::Stream)                                                       \
  X(cuEventQuery, cu::Event)                                                                    \
  X(cuEventSynchronize, cu::Event)                                                              \
  X(cuEventElapsedTime, float*, cu::Event, cu::Event)                                           \
  X(cuEventDestroy_v2, cu::Event)

/// A table of function pointers; a test may replace any of them.
struct Driver {
#define DETFUSE_DECLARE(name, ...) cu::Result (*name)(__VA_ARGS__) = nullptr;  // NOLINT
  DETFUSE_DRIVER_FUNCTIONS(DETFUSE_DECLARE)
#undef DETFUSE_DECLARE

  int version = 0;  // 13000 for CUDA 13.0.

  /// Initialises `libcuda.so.1` or a stand-in, which is open. `library` is for messages.
  static StatusOr<Driver> Start(void* handle, const std::string& library);

  /// OK, or "`action`: NAME (code): the driver's description".
  Status Check(cu::Result result, std::string_view action) const;
};

/// "13.0" for 13000.
inline std::string CudaVersionText(int version) {
  return Cat(version / 1000, ".", version % 1000 / 10);
}

/// The system's driver, or the library in `$DETFUSE_CUDA_DRIVER`.
StatusOr<Driver> OpenCudaDriver();

/// `libdetfuse_sim.so` from beside the program, or the library in `$DETFUSE_SIM`.
StatusOr<Driver> OpenSimulator();

}  // namespace detfuse
