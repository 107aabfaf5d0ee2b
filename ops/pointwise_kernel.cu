// One pointwise op, interpreted. On a machine without NVRTC this runs what follows RoIAlign.
#include "ops/device/any_tensor.cuh"
#include "ops/device/formula.cuh"

using Kind = detfuse::FormulaKind;

// `LaunchPointwise` in prebuilt.cc fills this in.
struct Arguments {
  i64 in_float, elements, rank, shape[8];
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

template <class Wide>
DEVICE void Interpret(const Arguments& a) {
  Wide stack[24 + 2] = {};  // A step may look past its arguments.
  Wide* end = stack;
  for (int step = 0; step < a.steps; ++step) {
    const auto [code, arity, value] = a.program[step];
    const Kind kind = static_cast<Kind>(code);
    end -= arity;
    Wide* x = end++;
    *x = kind == Kind::kOperand  ? a.operands[value].Load<Wide>(OffsetOf(a, a.operands[value]))
         : kind == Kind::kNumber ? static_cast<Wide>(__uint_as_float(value))
                                 : formula::Apply(kind, x);
  }
  a.out.Store(OffsetOf(a, a.out), stack[0]);
}

extern "C" __global__ void pointwise(const Arguments a) {
  if (ThreadIndex() < a.elements) a.in_float ? Interpret<f32>(a) : Interpret<i64>(a);
}
