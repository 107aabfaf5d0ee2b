// Finds a GPU, real or simulated.
#pragma once

#include <optional>

#include "runtime/cuda/gpu.h"

namespace detfuse {

/// The system's driver, or the library in `$DETFUSE_CUDA_DRIVER`.
StatusOr<Driver> OpenCudaDriver();

/// `libdetfuse_sim.so` from beside the program, or the library in `$DETFUSE_SIM`.
StatusOr<Driver> OpenSimulator();

/// The driver's first GPU, or its first of this architecture.
StatusOr<GpuInfo> FindGpu(const Driver& driver, std::optional<int> arch);

/// For a guest in another's program: `context`, else the stream's, else the thread's unless that is
/// on another GPU than `ordinal`, else that GPU's primary one.
StatusOr<std::shared_ptr<Gpu>> FindContext(cu::Context context, cu::Stream stream,
                                           std::optional<int> ordinal);

}  // namespace detfuse
