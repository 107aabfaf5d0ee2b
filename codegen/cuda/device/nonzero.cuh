// `nonzero`. A block takes a part of the elements, and `P` has `T`, `kRank` and `kThreads`.
#pragma once

#include "codegen/cuda/device/block_count.cuh"
#include "ops/device/any_tensor.cuh"
#include "runtime/device/selection_arguments.cuh"

using NonZeroArguments = selection::NonZeroArguments<AnyTensor>;

// Every thread calls `visit(chosen, index)` equally often. The last axis is first in `index`.
template <class P, class Visit>
DEVICE void VisitPart(const NonZeroArguments& a, const Visit& visit) {
  const i64 span = (a.elements - 1) / a.parts + 1, end = min((blockIdx.x + 1) * span, a.elements);
#pragma unroll 1
  for (i64 first = blockIdx.x * span; first < end; first += P::kThreads) {
    u64 rest = first + threadIdx.x;
    const bool exists = rest < end;
    const auto* x = Global<const typename P::T>(a.x.address);
    int index[P::kRank];
#pragma unroll
    for (int axis = 0; axis < P::kRank; ++axis) {
      index[axis] = axis + 1 < P::kRank ? Take(rest, a.extent[axis]) : rest;
      x += index[axis] * a.x.stride[axis];
    }
    visit(exists && Widen(*x) != 0, index);
  }
}

template <class P>
DEVICE void CountNonZero(const NonZeroArguments& a) {
  i64 count = 0;
  VisitPart<P>(a, [&](bool chosen, const int*) { count += chosen; });
  count = BlockSum<P::kThreads>(count);
  if (threadIdx.x == 0) Global<i64>(a.part_counts)[blockIdx.x] = count;
}

template <class P>
DEVICE void WriteNonZero(const NonZeroArguments& a) {
  i64 written = SumBefore<P::kThreads>(Global<const i64>(a.part_counts));
  VisitPart<P>(a, [&](bool chosen, const int* index) {
    const Census census = CountYes<P::kThreads>(chosen);
    i64* row = Global<i64>(a.out.address) + (written + census.before) * a.out.stride[0];
#pragma unroll
    for (int axis = 0; axis < P::kRank; ++axis) {
      if (chosen) row[(P::kRank - 1 - axis) * a.out.stride[1]] = index[axis];
    }
    written += census.total;
  });
  if (threadIdx.x == 0 && blockIdx.x == a.parts - 1) *Global<i64>(a.total) = written;
}
