// Turns the groups of a graph into steps: each one's fastest kernel, and what stands behind it.
#pragma once

#include "codegen/memory.h"
#include "codegen/ranking.h"

namespace detfuse {

struct Steps {
  std::vector<Step> steps;
  std::vector<BufferUse> uses;  // For each.
};

StatusOr<Steps> MakeSteps(const Graph& graph, Lowering& lowering, const CandidateOptions& options);

}  // namespace detfuse
