// Plans the workspace.
#pragma once

#include <vector>

#include "runtime/plan.h"

namespace detfuse {

/// The memory that a step uses: buffers, and the caller's tensors by their symbols.
struct BufferUse {
  std::vector<int> reads, writes, scratch;
  std::vector<std::string> boundary_reads, boundary_writes;
};

/// Gives buffers whose lives do not overlap one slot, and tells each step which it must follow. On
/// a GPU, a slot is not shared where that would order nearby steps that could run side by side.
void PlanMemory(const std::vector<BufferUse>& uses, Plan& plan);

}  // namespace detfuse
