// How close to the reference a model's results must be.
#pragma once

#include "ir/graph.h"
#include "passes/options.h"
#include "runtime/relative_error.h"

namespace detfuse {

/// The distance between the neighbouring values of an output that a quantiser gives, or else 0.
double QuantiserStep(const Node& output);

/// What detfuse promises for this model at this precision.
double Tolerance(const Graph& model, Precision precision);

}  // namespace detfuse
