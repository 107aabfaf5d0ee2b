// The CUDA back end.
#pragma once

#include "passes/analysis/target.h"

namespace detfuse {

/// `hopper` allows what only `sm_90a` has.
Target CudaTarget(int arch, bool hopper);

}  // namespace detfuse
