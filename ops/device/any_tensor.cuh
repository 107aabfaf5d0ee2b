// A tensor whose element type is an argument, for kernels that are compiled before any model.
#pragma once

#include "ops/device/element.cuh"
#include "runtime/dtype_enum.h"

using detfuse::DType;

template <int kRank>
struct AnyTensor {
  i64 address, dtype, stride[kRank];

  DEVICE bool Is(DType type) const { return dtype == static_cast<i64>(type); }

  // Calls `visit` with a pointer to an element.
  template <class Visitor>
  DEVICE auto Visit(i64 offset, const Visitor& visit) const {
    if (Is(DType::kF32)) return visit(Global<f32>(address) + offset);
    if (Is(DType::kF16)) return visit(Global<f16>(address) + offset);
    if (Is(DType::kBF16)) return visit(Global<bf16>(address) + offset);
    if (Is(DType::kI64)) return visit(Global<i64>(address) + offset);
    if (Is(DType::kI32)) return visit(Global<i32>(address) + offset);
    if (Is(DType::kI8)) return visit(Global<i8>(address) + offset);
    if (Is(DType::kU8)) return visit(Global<u8>(address) + offset);
    return visit(Global<bool>(address) + offset);
  }

  template <class Wide>
  DEVICE Wide Load(i64 offset) const {
    return Visit(offset, [](const auto* from) { return Narrow<Wide>(Widen(*from)); });
  }
  template <class Wide>
  DEVICE void Store(i64 offset, Wide value) const {
    Visit(offset, [&](auto* to) { Put(to, value); });
  }

  template <class T, class Wide>
  static DEVICE void Put(T* to, Wide value) {
    *to = Narrow<T>(value);
  }
};
