// A run of a resize, a pad or a crop, read from its operand.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "ops/device/axis_sampling.cuh"

template <class T, int kRank>
struct Sampled {
  const T* data;
  i64 stride[kRank];
  sampling::Axis axes[kRank];
};

// For a run along which nothing is resampled. `kBlended` of the axes are linear.
template <int kLanes, int kBlended, class T, int kRank, class Wide, int kRun>
DEVICE void SampleRun(const Sampled<T, kRank>& from, Wide fill, int axis, const int* i, int count,
                      Wide (&run)[kRun]) {
  sampling::Tap taps[kRank];
  bool inside = true;
#pragma unroll
  for (int k = 0; k < kRank; ++k) {
    taps[k] = from.axes[k].At(i[k]);
    inside = inside && taps[k].low >= 0;
  }
#pragma unroll
  for (int l = 0; l < kRun; ++l) run[l] = fill;
  if (!inside) return;
#pragma unroll
  for (int corner = 0; corner < 1 << kBlended; ++corner) {
    const T* at = from.data;
    f32 weight = 1;
#pragma unroll
    for (int k = 0, bits = corner; k < kRank; ++k) {
      const bool blends = from.axes[k].rule == sampling::Rule::kLinear, high = blends && bits % 2;
      at += (high ? taps[k].high : taps[k].low) * from.stride[k];
      if (blends) weight *= high ? taps[k].weight : 1 - taps[k].weight;
      bits >>= blends;
    }
    Wide values[kRun];
    Load<kLanes>(at, from.stride[axis], count, values);
#pragma unroll
    for (int l = 0; l < kRun; ++l) {
      const Wide share = kBlended == 0 ? values[l] : static_cast<Wide>(weight * values[l]);
      run[l] = corner == 0 ? share : run[l] + share;
    }
  }
}

// For a run along an axis that is resampled.
template <int kBlended, class T, int kRank, class Wide, int kRun>
DEVICE void SampleEach(const Sampled<T, kRank>& from, Wide fill, int axis, const int* i, int count,
                       Wide (&run)[kRun]) {
#pragma unroll
  for (int l = 0; l < kRun; ++l) {
    int at[kRank];
#pragma unroll
    for (int k = 0; k < kRank; ++k) at[k] = i[k] + (k == axis ? l : 0);
    Wide one[1] = {};
    if (l < count) SampleRun<1, kBlended>(from, fill, axis, at, 1, one);
    run[l] = one[0];
  }
}
