// The steps of a `Formula`. Device code includes this too, so it includes nothing.
#pragma once

namespace detfuse {

enum class FormulaKind {
  kOperand,
  kNumber,
  kAdd,
  kSub,
  kMul,
  kDiv,  // Integers round toward zero, and give 0 for a divisor of 0.
  kMin,  // NaN if either is; likewise kMax.
  kMax,
  kSqrt,
  kSigmoid,
  kTanh,
  kExp,
  kLog,
  kFloor,
  kRound,  // Ties go to even.
  kMod,    // Of integers, with the divisor's sign.
  kEqual,  // 1 or 0; likewise kLess.
  kLess,
  kSelect,  // The second argument unless the first is 0, else the third.
  kLog2,    // Exact at powers of two.
  kSin,
  kCos,
  kPow,   // As C's `pow`.
  kFmod,  // Of floats, with the dividend's sign. It is exact.
};

}  // namespace detfuse
