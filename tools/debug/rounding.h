// Tells a wrong kernel from a model that magnifies honest rounding.
#pragma once

#include "compiler/compile.h"
#include "ops/interpreter.h"

namespace detfuse {

/// For each element of each output, how far rounding could move it: a few times the most that it
/// moves when the interpreter's values are jittered at the working precision. It is infinite for an
/// element that comes and goes as a NaN or an infinity. Boxes are exact, so they are not jittered.
StatusOr<std::vector<Tensor>> RoundingSlack(const Graph& model, const std::vector<Tensor>& inputs,
                                            const Results& expected, const CompileOptions& options,
                                            int runs = 24);

/// The same, when each value is jittered by the tolerance as a share of itself alone. An element
/// then moves in proportion to the values that it is computed from, whatever lies elsewhere.
StatusOr<std::vector<Tensor>> WindowSlack(const Graph& model, const std::vector<Tensor>& inputs,
                                          const Results& expected, const CompileOptions& options,
                                          int runs);

}  // namespace detfuse
