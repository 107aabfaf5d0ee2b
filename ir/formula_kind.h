// The steps of a `Formula`. Device code includes this too, so it includes nothing.
#pragma once

namespace detfuse {

enum class FormulaKind {
  kOperand,
  kNumber,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMin,  // NaN if either is; likewise kMax.
  kMax,
  kSqrt,
  kSigmoid,
  kTanh,
  kIfNegative,  // The second argument if the first is below 0, else the third.
};

}  // namespace detfuse
