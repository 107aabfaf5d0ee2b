// The order of a tensor's axes in memory, and the limits on its size.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/names.h"
#include "runtime/dim.h"

namespace detfuse {

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1;  // Coordinates are 32-bit.
inline constexpr int64_t kMaxElements = int64_t{1} << 36;      // Offsets are 64-bit.

/// Which axis is innermost; the others keep their order.
enum class Layout {
  kRowMajor,      // The last.
  kChannelsLast,  // Axis 1: NHWC for a map, KRSC for a filter.
  kFiltersLast,   // Axis 0: for depthwise filters.
};

inline constexpr Named<Layout> kLayouts[] = {{Layout::kRowMajor, "row_major"},
                                             {Layout::kChannelsLast, "channels_last"},
                                             {Layout::kFiltersLast, "filters_last"}};

inline std::string_view ToString(Layout layout) { return NameIn(kLayouts, layout); }

/// -1 for a scalar.
inline int InnermostAxis(Layout layout, int rank) {
  return layout == Layout::kRowMajor ? rank - 1 : layout == Layout::kChannelsLast ? 1 : 0;
}

/// The strides, in elements, of a tensor without gaps.
inline Shape DenseStrides(const Shape& shape, Layout layout) {
  if (shape.empty()) return {};
  const int rank = shape.size();
  const int innermost = InnermostAxis(layout, rank);
  Shape strides(rank, 1);
  Dim step = shape[innermost];
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (axis == innermost) continue;
    strides[axis] = step;
    step = step * shape[axis];
  }
  return strides;
}

}  // namespace detfuse
