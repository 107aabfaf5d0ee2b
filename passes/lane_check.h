// The lane check: how many elements of a view one instruction may move.
#pragma once

#include "passes/decision.h"
#include "passes/views.h"

namespace detfuse {

/// Whether `lanes` elements along `axis`, starting at any multiple of `lanes`, are one aligned
/// vector. The extent does not matter, since kernels mask a short last vector.
Decision CheckLanes(const View& view, int axis, int lanes);

struct Lanes {
  int count = 1;
  std::vector<Condition> guard;
  std::string reason;  // Why not more, where the view is contiguous along the axis.
};

/// The most lanes, up to `limit` and 16 bytes, that pass the check.
Lanes WidestLanes(const View& view, int axis, int limit, bool allow_guard);

}  // namespace detfuse
