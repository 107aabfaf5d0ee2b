// Tiles in shared memory, and the asynchronous copies that fill them.
#pragma once

#include "codegen/cuda/device/access.cuh"

// A tile's rows are 64 bytes: four chunks of 16. The chunks are swizzled so that one chunk from
// each of eight neighbouring rows covers every bank once.
constexpr int kRowBytes = 64;

DEVICE int TileOffset(int row, int byte) { return row * kRowBytes + (byte ^ (row >> 1 & 3) << 4); }

// Starts to copy `count` elements, and to fill the rest of the `kLanes` with zeros.
template <int kLanes, class T>
DEVICE void CopyAsync(char* to, const T* from, int count) {
  constexpr int kBytes = kLanes * sizeof(T);
#if __CUDA_ARCH__ >= 800
  const int bytes = count * sizeof(T);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)),
                 "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
#else
  *reinterpret_cast<typename Word<kBytes>::Type*>(to) = LoadVector<kLanes>(from, count).bits;
#endif
}

// Ends a batch of copies.
DEVICE void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until all but the last `kPending` batches of every thread have landed.
template <int kPending>
DEVICE void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
  __syncthreads();
}
