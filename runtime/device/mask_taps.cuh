// Where a pasted mask is read along one axis. The interpreter and the kernels of both back ends all
// compile this text.
#pragma once

#include "runtime/device/portable.cuh"

namespace masks {

// Two neighbours, and the weight of the second.
struct Tap {
  int low, high;
  float weight;

  template <class T>
  PORTABLE T Blend(T first, T second) const {
    return (1 - weight) * first + weight * second;
  }
};

// A mask of `cells` elements, stretched from pixel `first` to pixel `last` of an image.
struct Axis {
  static constexpr int kFar = 1 << 30;

  int begin = 0, end = 0;  // The pixels of the image that it covers.
  int origin = 0, last_cell = 0;
  float scale = 0;

  PORTABLE Axis(long long first, long long last, long long cells, long long pixels) {
    if (cells == 0 || first > last || first <= -kFar || last >= kFar) return;
    if (last < 0 || first >= pixels) return;
    begin = first > 0 ? first : 0;
    end = last < pixels ? last + 1 : pixels;
    origin = first;
    last_cell = cells - 1;
    scale = static_cast<float>(cells) / static_cast<float>(last - first + 1);
  }

  PORTABLE bool Covers(long long pixel) const { return pixel >= begin && pixel < end; }

  PORTABLE Tap At(int pixel) const {
    const float position = fmaxf(Times(static_cast<float>(pixel - origin) + 0.5f, scale) - 0.5f, 0);
    if (position >= static_cast<float>(last_cell)) return {last_cell, last_cell, 0};
    const int low = static_cast<int>(position);
    return {low, low + 1, position - static_cast<float>(low)};
  }
};

}  // namespace masks
