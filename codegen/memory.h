// Plans the workspace.
#pragma once

#include <vector>

#include "runtime/plan.h"

namespace detfuse {

/// The buffers that a step reads and writes, its scratch included.
struct BufferUse {
  std::vector<int> reads, writes;
};

/// Gives buffers whose lives do not overlap one slot, and tells each step which it must follow.
void PlanMemory(const std::vector<BufferUse>& uses, Plan& plan);

}  // namespace detfuse
