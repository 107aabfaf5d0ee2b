// Which values may leave the range of fp16 although the network's maps are within it.
#pragma once

#include "ir/graph.h"

namespace detfuse {

/// The largest finite f16, and the least normal one.
inline constexpr float kLargestHalf = 65504, kLeastHalf = 0x1p-14f;

/// The largest finite magnitude in a host tensor.
float LargestMagnitude(const Tensor& tensor);

/// Whether f16 keeps the digits of a filter whose largest weight has this magnitude.
inline bool SuitsHalf(float largest) {
  return largest == 0 || (largest >= 4 * kLeastHalf && largest <= kLargestHalf);
}

/// The values that outgrow the maps from which they come, as squares, products, exponentials,
/// quotients and long sums do, and those that constants scale out of range. What a sigmoid, a root
/// or a norm brings back is not among them. Nor is a view, which is as its operands are.
NodeSet FindOutOfRange(const Graph& graph);

}  // namespace detfuse
