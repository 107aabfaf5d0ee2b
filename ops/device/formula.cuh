// The steps of a `detfuse::Formula` on the device. The `_rn` forms are never contracted, so a
// chain of ops gives the same bits whether it is fused or not.
#pragma once

#include "ops/device/element.cuh"

DEVICE f32 Add(f32 a, f32 b) { return __fadd_rn(a, b); }
DEVICE f32 Sub(f32 a, f32 b) { return __fsub_rn(a, b); }
DEVICE f32 Mul(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE f32 Div(f32 a, f32 b) { return __fdiv_rn(a, b); }
DEVICE f32 Sqrt(f32 x) { return __fsqrt_rn(x); }
DEVICE f32 Tanh(f32 x) { return tanhf(x); }
DEVICE f32 Sigmoid(f32 x) { return __fdividef(1, __fadd_rn(1, __expf(-x))); }
DEVICE f32 IfNegative(f32 x, f32 then, f32 otherwise) { return x < 0 ? then : otherwise; }

// Unlike fminf and fmaxf, these keep a NaN.
DEVICE f32 Min(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}
DEVICE f32 Max(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
