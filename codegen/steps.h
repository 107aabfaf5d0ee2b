// Turns the groups of a graph into steps: each one's fastest kernel, and what stands behind it.
#pragma once

#include "codegen/memory.h"
#include "codegen/tuning.h"
#include "codegen/variants.h"

namespace detfuse {

struct CandidateOptions {
  TunedChoices tuned = {};
  std::string tuned_on = {};  // The GPU that they are for, if one is known.
  /// Gives each step all the candidates that are worth timing. Convs that could be chained then
  /// have their own steps and also a common one.
  bool all_candidates = false;
  int shortlist = 4;  // How many that is, of the proven and of the unproven. 0 for all.
};

struct Steps {
  std::vector<Step> steps;
  std::vector<BufferUse> uses;  // For each.
};

StatusOr<Steps> MakeSteps(const Graph& graph, Lowering& lowering, const CandidateOptions& options);

}  // namespace detfuse
