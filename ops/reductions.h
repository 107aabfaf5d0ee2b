// `reduce`, `softmax` and `group_norm` each take a statistic of every row of their operand.
#pragma once

#include "ir/graph.h"

namespace detfuse {

inline bool IsReduction(const Node& node) {
  return node.is("reduce") || node.is("softmax") || node.is("group_norm");
}

/// How many neighbouring indices along each axis share a row: 1, all, or a group of channels.
Shape RowExtents(const Node& node);

}  // namespace detfuse
