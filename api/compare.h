// The measure by which a result is held to the reference.
#pragma once

#include "ir/graph.h"
#include "passes/options.h"

namespace detfuse {

/// The largest error, as a share of the largest finite magnitude in `expected`. Infinite if the
/// shapes differ, or a NaN or an infinity is in one and not the other.
StatusOr<double> RelativeError(const Tensor& got, const Tensor& expected, double step = 0);

/// The distance between the neighbouring values of an output that a quantiser gives, or else 0.
double QuantiserStep(const Node& output);

/// What detfuse promises for this model at this precision.
double Tolerance(const Graph& model, Precision precision);

}  // namespace detfuse
