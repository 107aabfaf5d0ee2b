// The geometry of a sliding window, shared by conv and pooling.
#pragma once

#include <array>

#include "ir/graph.h"

namespace detfuse {

/// Tap t of output o reads input `o * stride - pad + t * dilation`.
struct WindowAxis {
  Dim in, out, taps;
  Dim pad;  // Before the first element.
  int64_t stride = 1, dilation = 1;
};

/// Height, then width.
using Window = std::array<WindowAxis, 2>;

/// For a verified `conv` or `max_pool`.
Window WindowOf(const Node& node);

}  // namespace detfuse
