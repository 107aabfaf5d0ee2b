// From a fused graph to a plan.
#pragma once

#include "codegen/backend.h"

namespace detfuse {

/// The graph must have its lanes. Generated modules come back as source, yet to be compiled.
/// Weights are packed on `threads` threads, and each is freed as soon as it has been.
StatusOr<Plan> Lower(Graph graph, const Backend& backend, int threads);

}  // namespace detfuse
