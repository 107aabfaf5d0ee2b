// Element types and their conversions. NVRTC has no `cuda_fp16.h` without an include path, so
// these are inline PTX.
#pragma once

#define DEVICE __device__ __forceinline__

using f32 = float;
using i32 = int;
using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;
struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};

// Kernels hold every float as f32 and every integer as i64.
DEVICE f32 Widen(f32 x) { return x; }
DEVICE i64 Widen(i32 x) { return x; }
DEVICE i64 Widen(i64 x) { return x; }
DEVICE f32 Widen(bf16 x) { return __uint_as_float(static_cast<u32>(x.bits) << 16); }
DEVICE f32 Widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds to nearest, ties to even.
template <class T, class Wide>
DEVICE T Narrow(Wide x) {
  return x;
}
template <>
DEVICE f16 Narrow<f16>(f32 x) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}
template <>
DEVICE bf16 Narrow<bf16>(f32 x) {
  bf16 narrow;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
#else
  const u32 word = __float_as_uint(x);
  narrow.bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  return narrow;
}

// A kernel argument as a pointer. Not `__cvta_global_to_generic`: on that, NVRTC 13.0 never
// finishes compiling RoIAlign.
template <class T>
DEVICE T* Global(i64 address) {
  return reinterpret_cast<T*>(address);
}

DEVICE u64 ThreadIndex() { return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; }

// Takes the fastest-changing coordinate off a flat index.
DEVICE int Take(u64& index, u64 extent) {
  const int coordinate = index % extent;
  index /= extent;
  return coordinate;
}
