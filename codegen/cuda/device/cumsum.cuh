// Running sums of a line, always in the same order.
#pragma once

#include "codegen/cuda/device/access.cuh"
#include "ops/device/formula.cuh"

// The sum of `x` over the lanes up to this one.
template <class Wide>
DEVICE Wide SumInWarp(Wide x) {
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) {
    const Wide before = __shfl_up_sync(~0u, x, gap);
    if (threadIdx.x % 32 >= gap) x = formula::Add(before, x);
  }
  return x;
}

// `kTeam` is 1, or the size of the block, which takes one line. `read(k)` gives the k-th term, and
// `write(k, sum)` takes the sum of the terms up to it.
template <int kTeam, class Wide, class Read, class Write>
DEVICE void RunningSums(i64 length, const Read& read, const Write& write) {
  Wide carried = 0;
  if constexpr (kTeam == 1) {
    for (i64 k = 0; k < length; ++k) write(k, carried = formula::Add(carried, read(k)));
  } else {
    __shared__ Wide of_warps[kTeam / 32];
    for (i64 k = threadIdx.x; k - threadIdx.x < length; k += kTeam) {
      const Wide own = SumInWarp(k < length ? read(k) : 0);
      if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = own;
      __syncthreads();
      Wide before = 0;
      for (int warp = 0; warp < kTeam / 32; ++warp) {
        if (warp == threadIdx.x / 32) before = carried;
        carried = formula::Add(carried, of_warps[warp]);
      }
      if (k < length) write(k, formula::Add(before, own));
      __syncthreads();
    }
  }
}
