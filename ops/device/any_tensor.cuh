// A tensor whose element type is an argument, for kernels that are compiled before any model.
#pragma once

#include "ops/device/element.cuh"
#include "runtime/dtype_enum.h"

using detfuse::DType;

template <int kRank>
struct AnyTensor {
  i64 address, dtype, stride[kRank];

  DEVICE bool Is(DType type) const { return dtype == static_cast<i64>(type); }

  DEVICE f32 LoadFloat(i64 offset) const {
    if (Is(DType::kF16)) return Widen(Global<const f16>(address)[offset]);
    if (Is(DType::kBF16)) return Widen(Global<const bf16>(address)[offset]);
    return Global<const f32>(address)[offset];
  }
  DEVICE i64 LoadInteger(i64 offset) const {
    return Is(DType::kI64) ? Global<const i64>(address)[offset]
                           : Global<const i32>(address)[offset];
  }
  DEVICE void StoreFloat(i64 offset, f32 value) const {
    if (Is(DType::kF16)) Global<f16>(address)[offset] = Narrow<f16>(value);
    if (Is(DType::kBF16)) Global<bf16>(address)[offset] = Narrow<bf16>(value);
    if (Is(DType::kF32)) Global<f32>(address)[offset] = value;
  }
  DEVICE void StoreInteger(i64 offset, i64 value) const {
    if (Is(DType::kI64)) Global<i64>(address)[offset] = value;
    if (Is(DType::kI32)) Global<i32>(address)[offset] = value;
  }
};
