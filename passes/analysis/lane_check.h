// The lane check: how many elements of a view one instruction may move.
#pragma once

#include "passes/analysis/views.h"

namespace detfuse {

/// Whether neighbours along `axis` are neighbours in memory.
Decision CheckContiguous(const View& view, int axis);

/// Whether `lanes` elements along `axis`, starting at any multiple of `lanes`, are one aligned
/// vector. The extent does not matter, since kernels mask a short last vector.
Decision CheckLanes(const View& view, int axis, int lanes);

struct Lanes {
  int count = 1;
  std::vector<Condition> guard;
  std::string reason;  // Why not more, where the view is contiguous along the axis.
};

struct LaneLimits {
  int load = kMaxLanes;
  int epilogue = kMaxLanes;
  bool allow_guard = true;
  /// If vectors need no alignment, the lanes of a register. An access then has all, or one.
  int register_lanes = 0;
};

/// The most lanes, up to `limit`, that pass the check. An aligned vector has up to 16 bytes.
Lanes WidestLanes(const View& view, int axis, int limit, const LaneLimits& limits);

}  // namespace detfuse
