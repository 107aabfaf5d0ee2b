// One pointwise op, interpreted. On a machine without NVRTC this runs what follows RoIAlign.
#include "ir/formula_kind.h"
#include "ops/device/any_tensor.cuh"
#include "ops/device/formula.cuh"

using Kind = detfuse::FormulaKind;

// `LaunchPointwise` in prebuilt.cc fills this in.
struct Arguments {
  i64 elements, rank, shape[8];
  AnyTensor<8> out, operands[6];
  i64 steps;
  struct {
    i64 kind, arity, value;  // `value` is the operand's position, or the number's bits.
  } program[24];             // In postfix order.
};

DEVICE i64 OffsetOf(const Arguments& a, const AnyTensor<8>& tensor) {
  u64 index = ThreadIndex();
  i64 offset = 0;
  for (int axis = a.rank - 1; axis >= 0; --axis)
    offset += Take(index, a.shape[axis]) * tensor.stride[axis];
  return offset;
}

extern "C" __global__ void pointwise(const Arguments a) {
  if (ThreadIndex() >= a.elements) return;
  if (a.out.Is(DType::kI32) || a.out.Is(DType::kI64)) {  // Integers are only ever copied.
    a.out.StoreInteger(OffsetOf(a, a.out), a.operands[0].LoadInteger(OffsetOf(a, a.operands[0])));
    return;
  }
  f32 stack[24];
  f32* end = stack;
  for (int step = 0; step < a.steps; ++step) {
    const auto [code, arity, value] = a.program[step];
    const Kind kind = static_cast<Kind>(code);
    end -= arity;
    f32* x = end++;
    if (kind == Kind::kOperand) *x = a.operands[value].LoadFloat(OffsetOf(a, a.operands[value]));
    if (kind == Kind::kNumber) *x = __uint_as_float(value);
    if (kind == Kind::kAdd) *x = Add(x[0], x[1]);
    if (kind == Kind::kSub) *x = Sub(x[0], x[1]);
    if (kind == Kind::kMul) *x = Mul(x[0], x[1]);
    if (kind == Kind::kDiv) *x = Div(x[0], x[1]);
    if (kind == Kind::kMin) *x = Min(x[0], x[1]);
    if (kind == Kind::kMax) *x = Max(x[0], x[1]);
    if (kind == Kind::kSqrt) *x = Sqrt(x[0]);
    if (kind == Kind::kSigmoid) *x = Sigmoid(x[0]);
    if (kind == Kind::kTanh) *x = Tanh(x[0]);
    if (kind == Kind::kIfNegative) *x = IfNegative(x[0], x[1], x[2]);
  }
  a.out.StoreFloat(OffsetOf(a, a.out), stack[0]);
}
