// The measure by which a result is held to the reference.
#pragma once

#include "ir/graph.h"
#include "passes/analysis/options.h"

namespace detfuse {

/// The worst element of a result.
struct Difference {
  /// As a share of the largest finite magnitude that was expected. Infinite if the shapes or two
  /// integers differ, or a NaN or an infinity is in one and not the other.
  double error = 0;
  Ints index = {};
  double got = 0, expected = 0;
  Ints shape = {}, expected_shape = {};  // If they differ.
};

/// "worst element [0,3] is 1.5 and should be 2, off by 0.25 of the largest value", or "shape is
/// [3,4] and should be [2,4]".
std::string ToString(const Difference& difference);

/// Each element may be off by its own entry in `slack`, which is row-major fp32.
StatusOr<Difference> Compare(const Tensor& got, const Tensor& expected,
                             const Tensor* slack = nullptr);

/// What detfuse promises for this model at this precision, against a reference that has broken
/// near-ties as the device did.
double SettledTolerance(const Graph& model, Precision precision);

/// The same against one that broke them in its own way, for a model too shallow to spread that.
double Tolerance(const Graph& model, Precision precision);

}  // namespace detfuse
