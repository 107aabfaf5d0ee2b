#include "runtime/relative_error.h"

#include <algorithm>
#include <cmath>

namespace detfuse {

StatusOr<double> RelativeError(const Tensor& got, const Tensor& expected, double step) {
  if (got.shape != expected.shape || IsFloat(got.dtype) != IsFloat(expected.dtype)) return INFINITY;
  const DType wide = IsFloat(got.dtype) ? DType::kF32 : DType::kI64;
  ASSIGN_OR_RETURN(const Tensor a, Convert(got, wide));
  ASSIGN_OR_RETURN(const Tensor b, Convert(expected, wide));
  const int64_t count = a.size();
  if (wide == DType::kI64) {
    const auto near = [&](uint64_t x, uint64_t y) {
      return static_cast<double>(std::min(x - y, y - x)) <= step;
    };
    return std::equal(a.as<int64_t>(), a.as<int64_t>() + count, b.as<int64_t>(), near) ? 0
                                                                                       : INFINITY;
  }
  double error = 0, largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double x = a.as<float>()[i], y = b.as<float>()[i];
    if (std::isfinite(x) && std::isfinite(y)) {
      error = std::max(error, std::abs(x - y) - step);
      largest = std::max(largest, std::abs(y));
    } else if (x != y && !(std::isnan(x) && std::isnan(y))) {
      return INFINITY;
    }
  }
  return error == 0 ? 0 : error / largest;
}

}  // namespace detfuse
