// The geometry of a sliding window, shared by convs and pooling.
#pragma once

#include <algorithm>
#include <array>

#include "ops/ops.h"

namespace detfuse {

/// Tap t of output o reads input `o * stride - pad + t * dilation`. In a transposed conv, the input
/// and the output change places.
struct WindowAxis {
  Dim in, out, taps;
  Dim pad, far_pad;  // Before the first element and after the last.
  int64_t stride = 1, dilation = 1;
};

/// Height, then width.
using Window = std::array<WindowAxis, 2>;

/// For a verified conv or pool.
Window WindowOf(const Node& node);

/// `own`, and the attributes of a window.
std::vector<AttributeDef> WithWindow(std::vector<AttributeDef> own);

/// For shape rules: checks those attributes, and gives the result's shape.
StatusOr<Shape> WindowShape(const Node& node, const Dim& channels, Decision& valid);

/// A window axis whose sizes are known.
struct KnownAxis {
  int64_t in, out, taps, pad, far_pad, stride, dilation;

  int64_t At(int64_t output, int64_t tap) const { return output * stride - pad + tap * dilation; }
  bool Inside(int64_t at) const { return at >= 0 && at < in; }
  /// How many of an output's taps lie before `at`.
  int64_t TapsBefore(int64_t output, int64_t at) const {
    return std::clamp<int64_t>((at - At(output, 0) + dilation - 1) / dilation, 0, taps);
  }
};

std::array<KnownAxis, 2> AxesOf(const Evaluation& e);

}  // namespace detfuse
