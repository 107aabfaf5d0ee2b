// The CUDA back end.
#pragma once

#include "codegen/build.h"
#include "passes/analysis/target.h"

namespace detfuse {

/// `hopper` allows what only `sm_90a` has.
Target CudaTarget(int arch, bool hopper);

/// `driver_version` is that of the driver that will load the plan, or 0 if it is not known.
Toolchain CudaToolchain(int arch, bool hopper, int driver_version);

}  // namespace detfuse
