// From a fused graph to a plan.
#pragma once

#include "codegen/steps.h"

namespace detfuse {

/// The graph must have its lanes. Generated modules come back as source, yet to be compiled.
/// Weights are packed on `threads` threads, and each is freed as soon as it has been.
StatusOr<Plan> Lower(Graph graph, const Toolchain& toolchain, PassContext& context,
                     const CandidateOptions& options, int threads);

}  // namespace detfuse
