// One emitter for each way of mapping threads to elements.
#pragma once

#include "ops/prebuilt.h"
#include "passes/schedule.h"

namespace detfuse {

/// A thread for each run: pointwise and layout kernels, depthwise and general conv, and pooling.
Kernel EmitRuns(const Schedule& schedule);

/// A block for each tile of a conv, on tensor cores or FMAs.
Kernel EmitGemm(const Schedule& schedule, int arch);

/// A team of threads for each row of a reduction. Long rows take two kernels, which share the
/// memory that `scratch` gives for a number of floats.
std::vector<Kernel> EmitRows(const Schedule& schedule,
                             const std::function<Dim(const Dim&)>& scratch);

/// A block for each row of bins of each box.
Kernel EmitRoiAlign(const Schedule& schedule);

}  // namespace detfuse
