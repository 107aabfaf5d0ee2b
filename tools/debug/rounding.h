// Tells a wrong kernel from a model that magnifies honest rounding.
#pragma once

#include "api/compile.h"
#include "ops/interpreter.h"

namespace detfuse {

/// For each element of each output, how far rounding could move it: a few times the most that it
/// moves when the interpreter's values are jittered at the working precision. It is infinite for an
/// element that comes and goes as a NaN or an infinity. Boxes are exact, so they are not jittered.
StatusOr<std::vector<Tensor>> RoundingSlack(const Graph& model, const std::vector<Tensor>& inputs,
                                            const Results& expected, const CompileOptions& options,
                                            int runs = 24);

}  // namespace detfuse
