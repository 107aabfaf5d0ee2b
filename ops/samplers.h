// Resize, pad and crop, each described as one rule for each axis.
#pragma once

#include "ops/ops.h"

namespace detfuse {

/// The most values that an `extents` op lists.
inline constexpr size_t kMaxListedExtents = 64;

namespace attr {
inline constexpr AttributeId<Shape> kScaleBits{"scale_bits"}, kSteps{"steps"};
}  // namespace attr

/// How far an `extents` op moves with each index of each axis: its one value or, if it lists
/// several, the position in that list.
Shape StepsOf(const Node& node);

/// A `sampling::Axis` whose sizes may be symbolic.
struct SampledAxis {
  sampling::Rule rule;
  Dim in, out, before;
  sampling::Coordinates coordinates = {};
  float scale = 0;
  Dim step = 0, offset = 0, divisor = 1;
  bool inset = false;
  Dim after = 0;                       // Of an inset.
  std::optional<Dim> scale_bits = {};  // Those of `scale`, if only a call tells it.
};

/// For a verified sampler that has an operand.
std::vector<SampledAxis> SampledAxes(const Node& node);

/// What lies outside the operand.
inline float FillOf(const Node& node) {
  return node.is(op::kPad, op::kResize) ? node.get(attr::kValue) : 0;
}

}  // namespace detfuse
