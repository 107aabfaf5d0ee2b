// RoIAlign, upright or rotated, and RoIPool: `roi_align(%boxes, %batch, %map, ...)`. One map for
// each level of a pyramid may be followed by further pairs of boxes and batch indices, whose
// results follow those of the first.
#pragma once

#include <functional>

#include "ops/ops.h"

namespace detfuse {

inline constexpr int kRoiBoxes = 0, kRoiBatch = 1, kRoiMap = 2;  // Operand positions.

enum class RoiPool { kNone, kTorchvision, kMmcv };
inline constexpr Named<RoiPool> kRoiPools[] = {
    {RoiPool::kNone, "none"}, {RoiPool::kTorchvision, "torchvision"}, {RoiPool::kMmcv, "mmcv"}};

namespace attr {

inline constexpr AttributeId<bool> kRotated{"rotated"};
inline constexpr AttributeId<float> kAngleScale{"angle_scale"};
inline constexpr AttributeId<RoiPool> kRoiPool{"roi_pool", kRoiPools};

}  // namespace attr

struct RoiLevel {
  int operand;
  roi::Settings settings;
  float least_area,
      area_limit;  // It takes the boxes whose `roi::Area` is from one to below the other.
};

struct BoxList {
  int operand;  // Of the boxes. Their batch indices come next.
  Dim first, count;
};

roi::Method MethodOf(const Node& node);
inline int BoxLengthOf(const Node& node) { return roi::BoxLength(MethodOf(node)); }
int CountLevels(const Node& node);
/// Whether a box that `roi::HasNegativeArea` pools to 0. It is still a valid box.
bool DropsNegativeAreas(const Node& node);
std::vector<RoiLevel> LevelsOf(const Node& node);
std::vector<BoxList> BoxListsOf(const Node& node);

/// Whether it is `where(mask, roi_align(...), rest)`: a link of a pooler that is not yet merged.
inline bool AssignsPooled(const Node& node) {
  return node.is(op::kWhere) && node.operands[1]->is(op::kRoiAlign);
}

/// The least finite area for which `reaches` holds, or infinity. It must hold for all larger ones.
float LeastArea(const std::function<bool(float)>& reaches);

}  // namespace detfuse
