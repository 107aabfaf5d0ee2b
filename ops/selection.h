// The ops that choose elements by their values, and give their indices.
#pragma once

#include "ops/ops.h"
#include "runtime/device/selection.cuh"

namespace detfuse {
namespace op {

inline constexpr OpId kArgMax("arg_max"), kNms("nms"), kNonZero("nonzero"), kTopK("top_k");

}  // namespace op

inline constexpr Named<selection::BoxFormat> kBoxFormats[] = {
    {selection::BoxFormat::kCorners, "corners"},
    {selection::BoxFormat::kOrdered, "ordered"},
    {selection::BoxFormat::kCentres, "centres"}};

namespace attr {

inline constexpr AttributeId<bool> kLargest{"largest"}, kLast{"last"}, kSkipsNan{"skips_nan"};
inline constexpr AttributeId<Dim> kLimit{"limit"};
inline constexpr AttributeId<selection::BoxFormat> kBoxes{"boxes", kBoxFormats};

}  // namespace attr

inline selection::Search SearchOf(const Node& arg_max) {
  return {arg_max.get(attr::kLargest), arg_max.get(attr::kLast), arg_max.get(attr::kSkipsNan)};
}

/// The positions of the operands of `nms(boxes, scores, iou, [threshold], [most])`. The last two
/// are told apart by their types, and are 0 if they are left out.
struct NmsOperands {
  explicit NmsOperands(const Node& nms);

  static constexpr int kBoxes = 0, kScores = 1, kIou = 2;
  int threshold = 0, most = 0;
};

/// The most boxes that `nms` can keep of one class in one image.
Dim MostPerClass(const Node& nms);

}  // namespace detfuse
