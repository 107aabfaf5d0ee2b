// Finds the pyramid pooler by its data flow.
#pragma once

#include "passes/analysis/decision.h"

namespace detfuse {

/// Replaces each chain of `where(level == i, roi_align(boxes, map_i), ...)` by one `roi_align`, if
/// the level rises with the area of those boxes and always names one of the maps. The areas at
/// which it rises are found by running the graph's own arithmetic, so any constants give the
/// graph's own answer, also for a box of negative area. A chain that stays as it is gets a refusal.
void FindPyramids(Graph& graph, std::vector<Refusal>& refusals);

}  // namespace detfuse
