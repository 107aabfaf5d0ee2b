// As `detfuse::SaturatingAdd` and `SaturatingMul`, so that a requirement catches any overflow.
#pragma once

#include "runtime/device/dim_function.cuh"

constexpr dim::Number kLargest = 0x7fffffffffffffff;

PORTABLE dim::Number Sum(dim::Number a, dim::Number b) {
  if (b > 0 ? a > kLargest - b : a < -kLargest - b) return b > 0 ? kLargest : -kLargest;
  return a + b;
}

PORTABLE dim::Number Product(dim::Number a, dim::Number b) {
  const auto low = static_cast<dim::Number>(static_cast<unsigned long long>(a) * b);
  const dim::Number high = __mul64hi(a, b);
  return high == low >> 63 && low >= -kLargest ? low : high < 0 ? -kLargest : kLargest;
}
