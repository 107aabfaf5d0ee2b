// From a fused graph to a plan. A group becomes a step: its fastest kernel, and what stands behind
// it.
#pragma once

#include "codegen/ranking.h"

namespace detfuse {

/// The graph must have its lanes. Generated modules come back as source, yet to be compiled.
/// Weights are packed on `threads` threads, and each is freed as soon as it has been.
StatusOr<Plan> Lower(Graph graph, const Toolchain& toolchain, PassContext& context,
                     const CandidateOptions& options, int threads);

}  // namespace detfuse
