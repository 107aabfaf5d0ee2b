// Sliding windows, and what lies under their taps.
#pragma once

#include "codegen/cpu/code.h"
#include "ops/window.h"

namespace detfuse::cpu {

/// A `WindowAxis`, in a kernel.
struct Slide {
  Slide(Code& code, const WindowAxis& axis);
  Value in, out, taps, pad, far_pad, dilation;
  int64_t stride;
  bool padded;  // Whether any tap can leave the map.

  Value At(const Value& output, const Value& tap) const {
    return output * stride - pad + tap * dilation;
  }
  Value Inside(const Value& at) const { return padded ? (at >= 0) & (at < in) : true; }
  /// How many of an output's taps lie before `at`.
  Value TapsBefore(const Value& output, const Value& at) const {
    return Min(Max(at - At(output, 0) + dilation - 1, 0) / dilation, taps);
  }
};

/// Tap (r, s) of the result's pixel (y, x), which lies at (row, column) of the map.
struct Tap {
  Value n, y, x, r, s, row, column;
  Value inside;
};

/// `take(offset, vector)` for the channels from `first` on that a conv multiplies under a tap: the
/// map's, its prologue's, or those that a deformable conv interpolates. Later calls have larger
/// offsets, and a vector's last lanes may be anything.
void ReadUnderTap(Code& code, const Tap& tap, const Value& first, const Value& count,
                  const std::function<void(const Value&, const Value&)>& take);

/// A stretch of one row: `count` pixels from (n, y, x), which is pixel `slot` of its block.
struct Segment {
  Value n, y, x, count, slot;
};

/// Cuts `count` pixels, numbered from `first` over images of this size, into rows.
void ForEachSegment(Code& code, const Value& first, const Value& count, const Value& height,
                    const Value& width, const std::function<void(const Segment&)>& visit);

}  // namespace detfuse::cpu
