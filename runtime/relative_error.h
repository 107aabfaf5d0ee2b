// The measure by which one result is held to another.
#pragma once

#include "runtime/tensor.h"

namespace detfuse {

/// The largest error, as a share of the largest finite magnitude in `expected`. Infinite if the
/// shapes differ, or a NaN or an infinity is in one and not the other.
StatusOr<double> RelativeError(const Tensor& got, const Tensor& expected, double step = 0);

}  // namespace detfuse
