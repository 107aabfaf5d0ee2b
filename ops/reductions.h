// `reduce`, `softmax` and `group_norm` each take a statistic of every row of their operand.
#pragma once

#include "ops/ops.h"

namespace detfuse {

/// How many neighbouring indices along each axis share a row: 1, all, or a group of channels.
Shape RowExtents(const Node& node);

}  // namespace detfuse
