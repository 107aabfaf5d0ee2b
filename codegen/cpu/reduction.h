// The CPU's kernels for reductions, softmax and group norm.
#pragma once

#include "codegen/cpu/code.h"

namespace detfuse::cpu {

/// For `Family::schedule`.
int ScheduleReduction(Schedule& schedule, const LaneLimits& limits);

/// A work item for a few rows, or vectors of rows. Where those are few and long, a kernel before
/// it folds pieces of them.
std::vector<Kernel> EmitReduction(const Schedule& schedule, const Allocator& allocator,
                                  const Cpu& cpu);

}  // namespace detfuse::cpu
