// A run of channels of `grid_sample`.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "ops/device/grid_taps.cuh"

// Both axes have `kTaps` taps. The axes of `points` are the image, the row, the column, and x or y.
template <int kLanes, int kTaps, class T, class Coordinate, int kRun>
DEVICE void SampleGrid(const Map<T>& map, const Map<Coordinate>& points, const grid::Axis& down,
                       const grid::Axis& across, const int* i, int count, f32 (&run)[kRun]) {
  const grid::Taps x = across.At(Widen(*points.At(i[0], i[2], i[3], 0)));
  const grid::Taps y = down.At(Widen(*points.At(i[0], i[2], i[3], 1)));
#pragma unroll
  for (int tap = 0; tap < kTaps * kTaps; ++tap) {
    const int r = tap / kTaps, s = tap % kTaps;
    if (y.pixel[r] < 0 || x.pixel[s] < 0) continue;
    f32 values[kRun];
    Load<kLanes>(map.At(i[0], i[1], y.pixel[r], x.pixel[s]), map.stride[1], count, values);
#pragma unroll
    for (int l = 0; l < kRun; ++l) run[l] += y.weight[r] * x.weight[s] * values[l];
  }
}
