// The steps of a `detfuse::Formula`, for the interpreter and the device. None is contracted with
// another, so a chain of ops gives the same bits whether it is fused or not.
#pragma once

#include "ir/formula_kind.h"
#include "runtime/device/portable.cuh"

namespace formula {

#ifdef __CUDACC__
PORTABLE float Add(float a, float b) { return __fadd_rn(a, b); }
PORTABLE float Sub(float a, float b) { return __fsub_rn(a, b); }
PORTABLE float Div(float a, float b) { return __fdiv_rn(a, b); }
PORTABLE float Sqrt(float x) { return __fsqrt_rn(x); }
PORTABLE float Sigmoid(float x) { return __fdividef(1, __fadd_rn(1, __expf(-x))); }
PORTABLE float Exp(float x) { return expf(x); }
PORTABLE float Log(float x) { return logf(x); }
PORTABLE float Log2(float x) { return log2f(x); }
PORTABLE float Sin(float x) { return sinf(x); }
PORTABLE float Cos(float x) { return cosf(x); }
#else
PORTABLE float Add(float a, float b) { return a + b; }
PORTABLE float Sub(float a, float b) { return a - b; }
PORTABLE float Div(float a, float b) { return a / b; }
PORTABLE float Sqrt(float x) { return sqrtf(x); }
PORTABLE float Sigmoid(float x) { return 1 / (1 + exp(-static_cast<double>(x))); }
PORTABLE float Exp(float x) { return exp(static_cast<double>(x)); }
PORTABLE float Log(float x) { return log(static_cast<double>(x)); }
PORTABLE float Log2(float x) { return log2(static_cast<double>(x)); }
PORTABLE float Sin(float x) { return sin(static_cast<double>(x)); }
PORTABLE float Cos(float x) { return cos(static_cast<double>(x)); }
#endif
PORTABLE float Mul(float a, float b) { return Times(a, b); }
PORTABLE float Tanh(float x) { return tanhf(x); }
// In float64, so that a power which fp32 can hold is exact.
PORTABLE float Pow(float a, float b) { return pow(static_cast<double>(a), static_cast<double>(b)); }
PORTABLE float Fmod(float a, float b) { return fmodf(a, b); }
PORTABLE float Floor(float x) { return floorf(x); }
PORTABLE float RoundToEven(float x) { return rintf(x); }

using Whole = long long;
using Wrapping = unsigned long long;

PORTABLE Whole Add(Whole a, Whole b) { return static_cast<Wrapping>(a) + b; }
PORTABLE Whole Sub(Whole a, Whole b) { return static_cast<Wrapping>(a) - b; }
PORTABLE Whole Mul(Whole a, Whole b) { return static_cast<Wrapping>(a) * b; }
PORTABLE Whole Div(Whole a, Whole b) { return b == 0 || b == -1 ? Mul(a, b) : a / b; }
PORTABLE Whole Mod(Whole a, Whole b) {
  const Whole rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
PORTABLE T Equal(T a, T b) {
  return a == b;
}
template <class T>
PORTABLE T Less(T a, T b) {
  return a < b;
}
template <class T>
PORTABLE T Select(T condition, T then, T otherwise) {
  return condition != 0 ? then : otherwise;
}

// Unlike fminf and fmaxf, these keep a NaN.
template <class T>
PORTABLE T Min(T a, T b) {
  return a < b || a != a ? a : b;
}
template <class T>
PORTABLE T Max(T a, T b) {
  return a > b || a != a ? a : b;
}
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
PORTABLE float Min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
PORTABLE float Max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// One step, chosen at run time. `T` is float or a 64-bit integer.
template <class T>
PORTABLE T Apply(detfuse::FormulaKind kind, const T* x) {
  using Kind = detfuse::FormulaKind;
  const decltype(*x + Whole()) a = x[0], b = x[1];
  if (kind == Kind::kAdd) return Add(a, b);
  if (kind == Kind::kSub) return Sub(a, b);
  if (kind == Kind::kMul) return Mul(a, b);
  if (kind == Kind::kDiv) return Div(a, b);
  if (kind == Kind::kMin) return Min(a, b);
  if (kind == Kind::kMax) return Max(a, b);
  if (kind == Kind::kEqual) return Equal(a, b);
  if (kind == Kind::kLess) return Less(a, b);
  if (kind == Kind::kSelect) return Select(x[0], x[1], x[2]);
  if constexpr (sizeof(T) == sizeof(Whole)) {
    return Mod(a, b);
  } else {
    if (kind == Kind::kSqrt) return Sqrt(a);
    if (kind == Kind::kSigmoid) return Sigmoid(a);
    if (kind == Kind::kTanh) return Tanh(a);
    if (kind == Kind::kExp) return Exp(a);
    if (kind == Kind::kLog) return Log(a);
    if (kind == Kind::kLog2) return Log2(a);
    if (kind == Kind::kSin) return Sin(a);
    if (kind == Kind::kCos) return Cos(a);
    if (kind == Kind::kPow) return Pow(a, b);
    if (kind == Kind::kFmod) return Fmod(a, b);
    return kind == Kind::kFloor ? Floor(a) : RoundToEven(a);
  }
}

}  // namespace formula
