// Reads by computed indices.
#pragma once

#include "codegen/cuda/device/access.cuh"

// Counts `index` from the end if it is negative. One that is out of range fails the run.
DEVICE bool Wrap(i64& index, i64 extent, u32* bad_indices) {
  if (index < 0) index += extent;
  if (index >= 0 && index < extent) return true;
  atomicAdd(bad_indices, 1u);
  return false;
}

// The operand of a gather, of which `kCount` axes are indexed.
template <class T, int kCount>
struct Gathered {
  const T* data;  // At the run's start on the other axes.
  i64 step;       // Along the run, unless that is one of them.
  i64 extent[kCount], stride[kCount];
  const i64* indices[kCount];  // A run of each.
  u32* bad_indices;

  // Moves `at` to the indices of lane `l`, and returns whether they are in range.
  DEVICE bool Find(int l, const T*& at) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      i64 index = indices[k][l];
      if (!Wrap(index, extent[k], bad_indices)) return false;
      at += index * stride[k];
    }
    return true;
  }
};

// For a run whose lanes share their indices.
template <int kLanes, class T, int kCount, class Wide, int kRun>
DEVICE void GatherRun(const Gathered<T, kCount>& from, int count, Wide (&run)[kRun]) {
  const T* at = from.data;
  if (count > 0 && from.Find(0, at)) return Load<kLanes>(at, from.step, count, run);
#pragma unroll
  for (int l = 0; l < kRun; ++l) run[l] = 0;
}

template <class T, int kCount, class Wide, int kRun>
DEVICE void GatherEach(const Gathered<T, kCount>& from, int count, Wide (&run)[kRun]) {
#pragma unroll
  for (int l = 0; l < kRun; ++l) {
    const T* at = from.data + l * from.step;
    run[l] = l < count && from.Find(l, at) ? Widen(Vector<T, 1>::Load(at).lane[0]) : 0;
  }
}
