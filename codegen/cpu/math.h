// Element types and a formula's steps, on vectors. Kernels hold every float as `float` and every
// integer as `i64`.
#pragma once

#include "codegen/cpu/function.h"
#include "ir/formula.h"
#include "runtime/dtype.h"

namespace detfuse::cpu {

/// How an element lies in memory.
std::string StoredAs(DType type);
Value Widen(const Value& stored, DType type);
/// As `CastElement`.
Value Narrow(const Value& wide, DType type);
/// The value that `wide` would have after a trip through memory.
inline Value Round(const Value& wide, DType type) { return Widen(Narrow(wide, type), type); }

Value ToFloat(const Value& x);
/// Within 2 units in the last place.
Value Exp(const Value& x);
/// 2^shift * exp(-x), as a factor near 1 and a power of two, which must be normal or infinite. It
/// is shorter than `Exp`, and its polynomial errs by under 1e-7.
std::pair<Value, Value> Decay(const Value& x, int shift);

/// Laid end to end, each lane of the results is the sum of `count` neighbouring ones, or else 0.
Values AddNeighbours(Values vectors, int count);

/// The operands are all floats or all integers.
Value Compute(const Formula& formula, const Values& operands);

}  // namespace detfuse::cpu
