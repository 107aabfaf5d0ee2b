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

}  // namespace detfuse
