// The file that `--candidate-log` names. docs/tuning.md has its format.
#pragma once

#include "compiler/tune.h"

namespace detfuse {

/// Appends a line for all that it hears, and flushes it. An empty path gives no observer.
StatusOr<TuneObserver> OpenCandidateLog(const Path& path, const GpuExecutable& executable);

}  // namespace detfuse
