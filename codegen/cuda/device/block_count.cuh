// Counting among the threads of a block, which must all take part.
#pragma once

#include "ops/device/element.cuh"

DEVICE u32 EarlierLanes() { return (1u << threadIdx.x % 32) - 1; }

struct Census {
  int before, total;  // A thread learns the first only if it says yes.
};

// How many threads say yes: before this one, and in all. It is also a barrier.
template <int kThreads>
DEVICE Census CountYes(bool yes) {
  __shared__ int in_warp[kThreads / 32];
  const u32 votes = __ballot_sync(~0u, yes);
  if (threadIdx.x % 32 == 0) in_warp[threadIdx.x / 32] = __popc(votes);
  Census census{__popc(votes & EarlierLanes()), __syncthreads_count(yes)};
  if (census.total == 0) return census;
#pragma unroll 1
  for (int warp = 0; yes && warp < threadIdx.x / 32; ++warp) census.before += in_warp[warp];
  __syncthreads();
  return census;
}

// Gives every thread the sum of all their values. A kernel calls it once.
template <int kThreads>
DEVICE i64 BlockSum(i64 value) {
  __shared__ i64 in_warp[kThreads / 32];
#pragma unroll
  for (int half = 16; half > 0; half /= 2) value += __shfl_xor_sync(~0u, value, half);
  if (threadIdx.x % 32 == 0) in_warp[threadIdx.x / 32] = value;
  __syncthreads();
  i64 sum = 0;
  for (const i64 part : in_warp) sum += part;
  return sum;
}

// The sum of the counts that an earlier launch left for the blocks before this one.
template <int kThreads, class Count>
DEVICE i64 SumBefore(const Count* counts) {
  i64 sum = 0;
#pragma unroll 1
  for (u32 block = threadIdx.x; block < blockIdx.x; block += kThreads) sum += counts[block];
  return BlockSum<kThreads>(sum);
}
