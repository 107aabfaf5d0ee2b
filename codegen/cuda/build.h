// Compiles the modules of a plan.
#pragma once

#include "codegen/cache.h"
#include "codegen/cuda/nvrtc.h"

namespace detfuse {

struct BuildReport {
  int compiled = 0;
  int cached = 0;
  Status cache;  // Why the cache could not be written, if it could not. The build goes on.
};

/// Compiles, on `threads` threads, every module that has no cubin and is not in the cache.
StatusOr<BuildReport> BuildModules(Plan& plan, const Nvrtc& nvrtc, const KernelCache& cache,
                                   int threads);

}  // namespace detfuse
