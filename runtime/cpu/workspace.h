// Lays out the workspace of a plan whose steps run one after another.
#pragma once

#include <limits>

#include "runtime/bind.h"

namespace detfuse {

/// The first and the last step that use a buffer.
struct Lifetime {
  int first = std::numeric_limits<int>::max(), last = -1;
};

/// Lets several buffers take the place of a larger one, which slots cannot. It never needs more
/// than `LayOutWorkspace`.
Workspace PackWorkspace(const Plan& plan, const std::vector<Lifetime>& lifetimes,
                        const BoundPlan& bound);

}  // namespace detfuse
