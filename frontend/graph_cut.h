// Cuts and reshapes a graph that was read as text.
#pragma once

#include "frontend/options.h"
#include "ir/graph.h"

namespace detfuse {

/// Groups and lanes go if anything changes, since they were chosen for the old graph.
Status ApplyLoadOptions(Graph& graph, const LoadOptions& options);

}  // namespace detfuse
