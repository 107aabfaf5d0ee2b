// A depthwise conv in which a thread computes a run of channels for a few pixels along a row. They
// share each load of a weight, and of a pixel under their windows.
//
// `P` holds the constants: kPixels; kTaps, kStride and kDilation along the row; kLanes and
// kFilterLanes.
#pragma once

#include "codegen/cuda/device/window.cuh"

template <class P, class T, class F, class Epilogue>
DEVICE void DepthwiseRow(const Map<T>& map, const Map<F>& filter, const Window& window,
                         const int (&i)[4], int count, const Epilogue& epilogue) {
  constexpr int kColumns = (P::kPixels - 1) * P::kStride + (P::kTaps - 1) * P::kDilation + 1;
  f32 sums[P::kPixels][P::kLanes] = {};
#pragma unroll 1
  for (int r = 0; r < window.y.taps; ++r) {
    const int y = window.y.At(i[2], r), left = window.x.At(i[3], 0);
    Vector<T, P::kLanes> columns[kColumns] = {};
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (window.y.Inside(y) && window.x.Inside(left + j))
        columns[j] = LoadVector<P::kLanes>(map.At(i[0], i[1], y, left + j), count);
    }
#pragma unroll
    for (int s = 0; s < P::kTaps; ++s) {
      f32 weights[P::kLanes];
      Load<P::kFilterLanes>(filter.At(i[1], 0, r, s), filter.stride[0], count, weights);
#pragma unroll
      for (int p = 0; p < P::kPixels; ++p) {
#pragma unroll
        for (int l = 0; l < P::kLanes; ++l)
          sums[p][l] += columns[p * P::kStride + s * P::kDilation].Wide(l) * weights[l];
      }
    }
  }
#pragma unroll
  for (int p = 0; p < P::kPixels; ++p) {
    const int at[4] = {i[0], i[1], i[2], i[3] + p};
    if (p < window.x.out - i[3]) epilogue(at, count, sums[p]);
  }
}
