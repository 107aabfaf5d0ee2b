// A conv with few results is split along its depth, so that more blocks share it. Each split leaves
// its sums as further images, and a second kernel adds them, always in the same order.
#pragma once

#include "codegen/cuda/device/access.cuh"

// The map's channels are padded to whole runs.
template <int kRun>
DEVICE void StoreSums(const Map<f32>& sums, const int* i, const f32* run) {
  Store<4>(const_cast<f32*>(sums.At(i[0], i[1], i[2], i[3])), 1, kRun,
           *reinterpret_cast<const f32(*)[kRun]>(run));
}

template <int kSplits, int kRun>
DEVICE void AddSplits(const Map<f32>& sums, int images, const int (&i)[4], f32 (&run)[kRun]) {
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    f32 part[kRun];
    Load<4>(sums.At(split * images + i[0], i[1], i[2], i[3]), 1, kRun, part);
#pragma unroll
    for (int l = 0; l < kRun; ++l) run[l] += part[l];
  }
}
