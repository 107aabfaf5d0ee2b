// The top of `explain --html`: where a plan's work goes, and which refusals touch the most of it.
#pragma once

#include "ir/graph.h"
#include "runtime/plan.h"

namespace detfuse {

/// HTML. It links to each step by its name, and to reason i as `refusal` and that number.
std::string Summary(const Graph& fused, const Plan& plan, const std::vector<Reason>& reasons,
                    const Bindings& sizes);

}  // namespace detfuse
