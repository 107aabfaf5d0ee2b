// Compiles the modules of a plan.
#pragma once

#include "codegen/cache.h"
#include "codegen/toolchain.h"

namespace detfuse {

struct BuildReport {
  int compiled = 0;
  int cached = 0;
  Status cache;  // Why the cache could not be written, if it could not. The build goes on.
};

/// Compiles, on `threads` threads, every module that is not prebuilt and is not in the cache.
/// Those that it finishes are cached, even if another fails or it is cancelled.
StatusOr<BuildReport> BuildModules(Plan& plan, const Toolchain& toolchain, const KernelCache& cache,
                                   int threads, const Cancelled& cancelled);

}  // namespace detfuse
