// Max and average pooling. Vectors run along the channels or, on an NCHW map, along its rows.
#pragma once

#include "codegen/cpu/section.h"

namespace detfuse::cpu {

// For the pools' rows of the table.
bool PoolNeedsVectors(const Node& pool, int map);
int SchedulePool(Schedule& schedule, const LaneLimits& limits);

/// Does the work that the results of a region share, and returns what then computes each. The
/// region's spans have at most `width` and `height` indices.
Given Pool(Code& code, const Region& region, int64_t width, int64_t height);

}  // namespace detfuse::cpu
