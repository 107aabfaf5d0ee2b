// RoIAlign: `roi_align(%boxes, %batch, %map)`.
#pragma once

#include "ir/graph.h"
#include "ops/device/roi_sampling.cuh"

namespace detfuse {

inline constexpr int kRoiBoxes = 0, kRoiBatch = 1, kRoiMap = 2;  // Operand positions.

roi::Settings RoiSettingsOf(const Node& node);

}  // namespace detfuse
