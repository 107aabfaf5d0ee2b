// The functions in a `detfuse::Dim`, for the host and for the kernel that follows a count.
#pragma once

#include "runtime/device/portable.cuh"

namespace dim {

using Number = long long;

// Files hold these numbers. A float is held as its bits, in a signed 32-bit integer.
enum class Function {
  kSymbol,
  kDivide,
  kMin,
  kMax,
  kBroadcast,
  kFloatMul,  // These two scale an integer by a float, and round down.
  kFloatDiv,
  kF64Ratio,  // The bits of the double `a / b`, or 0 unless both are positive. They order as it
              // does.
  kF64Scale,  // An integer times such a double, rounded down.
  kF32,       // The float nearest to an integer.
  kF32Floor,  // These two give integers. Ties go to even.
  kF32Round,
  kF32Add,
  kF32Sub,
  kF32Mul,
  kF32Div,
  kF32Min,
  kF32Max,
};

template <class To, class From>
PORTABLE To SameBits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
PORTABLE float FloatOf(Number bits) { return SameBits<float>(static_cast<int>(bits)); }
PORTABLE Number BitsOf(float value) { return value == value ? SameBits<int>(value) : 0x7fc00000; }

// What does not fit stops at an end of the range, so that a limit check catches it.
PORTABLE Number Whole(double value) {
  constexpr Number kLargest = 0x7fffffffffffffff;
  return fabs(value) < 0x1p63 ? static_cast<Number>(value) : value < 0 ? -kLargest : kLargest;
}

// A function of one argument ignores `b`.
PORTABLE Number Apply(Function function, Number a, Number b) {
  const float x = FloatOf(a), y = FloatOf(b);
  switch (function) {
    case Function::kSymbol:
      break;
    case Function::kDivide:
      return b > 0 ? a / b - (a % b < 0 ? 1 : 0) : 0;
    case Function::kMin:
      return a < b ? a : b;
    case Function::kMax:
      return a > b ? a : b;
    case Function::kBroadcast:
      return a == 1 ? b : a;
    case Function::kFloatMul:
      return Whole(floorf(Times(static_cast<float>(a), y)));
    case Function::kFloatDiv:
      return Whole(floorf(static_cast<float>(a) / y));
    case Function::kF64Ratio:
      return a > 0 && b > 0 ? SameBits<Number>(static_cast<double>(a) / static_cast<double>(b)) : 0;
    case Function::kF64Scale:
      return Whole(floor(static_cast<double>(a) * SameBits<double>(b)));
    case Function::kF32:
      return BitsOf(static_cast<float>(a));
    case Function::kF32Floor:
      return Whole(floorf(x));
    case Function::kF32Round:
      return Whole(rintf(x));
    case Function::kF32Add:
      return BitsOf(x + y);
    case Function::kF32Sub:
      return BitsOf(x - y);
    case Function::kF32Mul:
      return BitsOf(Times(x, y));
    case Function::kF32Div:
      return BitsOf(x / y);
    case Function::kF32Min:
      return BitsOf(x < y || x != x ? x : y);
    case Function::kF32Max:
      return BitsOf(x > y || x != x ? x : y);
  }
  return a;
}

}  // namespace dim
