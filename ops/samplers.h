// Resize, pad and crop, each described as one rule for each axis.
#pragma once

#include "ops/ops.h"

namespace detfuse {

/// The most values that an `extents` op lists.
inline constexpr size_t kMaxListedExtents = 64;

/// A `sampling::Axis` whose sizes may be symbolic.
struct SampledAxis {
  sampling::Rule rule;
  Dim in, out, before;
  sampling::Coordinates coordinates = {};
  float scale = 0;
  Dim step = 0, offset = 0, divisor = 1;
};

/// For a verified sampler that has an operand.
std::vector<SampledAxis> SampledAxes(const Node& node);

/// What lies outside the operand.
inline float FillOf(const Node& node) { return node.is(op::kPad) ? node.get(attr::kValue) : 0; }

}  // namespace detfuse
