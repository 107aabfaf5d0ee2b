// Sliding windows, and the anchors that give each thread its own: depthwise conv, general conv and
// max pooling. Each fills the run that starts at `i`, a coordinate of the result.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "ops/device/formula.cuh"

struct WindowAxis {
  int in, out, taps, pad, stride, dilation;

  DEVICE int At(int output, int tap) const { return output * stride - pad + tap * dilation; }
  DEVICE bool Inside(int at) const { return static_cast<u32>(at) < static_cast<u32>(in); }
};

struct Window {
  WindowAxis y, x;
};

template <int kLanes, int kFilterLanes, class T, class F, int kRun>
DEVICE void DepthwiseConv(const Map<T>& map, const Map<F>& filter, const Window& window,
                          const int (&i)[4], int count, f32 (&sums)[kRun]) {
  for (int r = 0; r < window.y.taps; ++r) {
    for (int s = 0; s < window.x.taps; ++s) {
      const int y = window.y.At(i[2], r), x = window.x.At(i[3], s);
      f32 values[kRun] = {}, weights[kRun];
      if (window.y.Inside(y) && window.x.Inside(x)) {
        Load<kLanes>(map.At(i[0], i[1], y, x), map.stride[1], count, values);
      }
      Load<kFilterLanes>(filter.At(i[1], 0, r, s), filter.stride[0], count, weights);
#pragma unroll
      for (int l = 0; l < kRun; ++l) sums[l] += values[l] * weights[l];
    }
  }
}

// `depth` channels and `filters` filters make a group.
template <class T, class F>
DEVICE void GeneralConv(const Map<T>& map, const Map<F>& filter, const Window& window, int depth,
                        int filters, const int (&i)[4], f32 (&sum)[1]) {
  const int first_channel = i[1] / filters * depth;
  for (int r = 0; r < window.y.taps; ++r) {
    for (int s = 0; s < window.x.taps; ++s) {
      const int y = window.y.At(i[2], r), x = window.x.At(i[3], s);
      const bool inside = window.y.Inside(y) && window.x.Inside(x);
      for (int c = 0; c < depth; ++c) {
        const f32 value = inside ? Widen(*map.At(i[0], first_channel + c, y, x)) : 0;
        sum[0] += value * Widen(*filter.At(i[1], c, r, s));
      }
    }
  }
}

// The taps that fall on the map. A small window tests each instead, so that its loops unroll.
DEVICE int2 TapsToVisit(const WindowAxis& axis, int output) {
  if (axis.taps <= 16) return {0, axis.taps};
  const i64 start = axis.At(output, 0), ceiling = axis.dilation - 1;
  return {static_cast<int>((max(-start, 0LL) + ceiling) / axis.dilation),
          static_cast<int>(
              min((axis.in - start + ceiling) / axis.dilation, static_cast<i64>(axis.taps)))};
}

template <int kLanes, class T, int kRun>
DEVICE void MaxPool(const Map<T>& map, const Window& window, const int (&i)[4], int count,
                    f32 (&best)[kRun]) {
#pragma unroll
  for (int l = 0; l < kRun; ++l) best[l] = __uint_as_float(0xff800000);  // Minus infinity.
  const int2 rows = TapsToVisit(window.y, i[2]), columns = TapsToVisit(window.x, i[3]);
  for (int r = rows.x; r < rows.y; ++r) {
    for (int s = columns.x; s < columns.y; ++s) {
      const int y = window.y.At(i[2], r), x = window.x.At(i[3], s);
      if (!window.y.Inside(y) || !window.x.Inside(x)) continue;
      f32 values[kRun];
      Load<kLanes>(map.At(i[0], i[1], y, x), map.stride[1], count, values);
#pragma unroll
      for (int l = 0; l < kRun; ++l) best[l] = Max(best[l], values[l]);
    }
  }
}
