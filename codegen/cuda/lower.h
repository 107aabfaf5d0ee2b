// From a fused graph to a plan.
#pragma once

#include "codegen/cuda/variants.h"

namespace detfuse {

/// The graph must have its lanes. Generated modules come back as source, yet to be compiled.
StatusOr<Plan> LowerToCuda(const Graph& graph, const Target& target);

}  // namespace detfuse
