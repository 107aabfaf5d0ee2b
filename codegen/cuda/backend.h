// The CUDA back end.
#pragma once

#include "codegen/toolchain.h"

namespace detfuse {

/// `driver_version` is that of the driver that will load the plan, or 0 if it is not known.
Backend CudaBackend(const PassOptions& options, int driver_version);

}  // namespace detfuse
