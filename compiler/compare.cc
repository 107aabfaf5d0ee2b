#include "compiler/compare.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "ops/ops.h"

namespace detfuse {

std::string ToString(const Difference& difference) {
  if (difference.shape != difference.expected_shape) {
    return Cat("shape is ", Bracketed(difference.shape), " and should be ",
               Bracketed(difference.expected_shape));
  }
  std::string values =
      absl::StrFormat("worst element %s is %.8g and should be %.8g", Bracketed(difference.index),
                      difference.got, difference.expected);
  if (std::isinf(difference.error)) return values;
  return values + absl::StrFormat(", off by %.2g of the largest value", difference.error);
}

StatusOr<Difference> Compare(const Tensor& got, const Tensor& expected, const Tensor* slack) {
  if (got.shape != expected.shape || IsFloat(got.dtype) != IsFloat(expected.dtype))
    return Difference{.error = INFINITY, .shape = got.shape, .expected_shape = expected.shape};
  const bool floats = IsFloat(got.dtype);
  ASSIGN_OR_RETURN(const Tensor a, Convert(got, floats ? DType::kF32 : DType::kI64));
  ASSIGN_OR_RETURN(const Tensor b, Convert(expected, a.dtype));
  Difference worst;
  double largest = 0;
  int64_t at = 0;
  for (int64_t i = 0, count = a.size(); i < count; ++i) {
    const double x = floats ? a.as<float>()[i] : static_cast<double>(a.as<int64_t>()[i]);
    const double y = floats ? b.as<float>()[i] : static_cast<double>(b.as<int64_t>()[i]);
    const double allowed = slack ? slack->as<float>()[i] : 0;
    if (std::isfinite(y)) largest = std::max(largest, std::abs(y));
    double error = 0;
    if (!floats) {
      const uint64_t gap = a.as<uint64_t>()[i] - b.as<uint64_t>()[i];
      if (static_cast<double>(std::min(gap, -gap)) > allowed) error = INFINITY;
    } else if (std::isfinite(x) && std::isfinite(y)) {
      error = std::abs(x - y) - allowed;
    } else if (x != y && !(std::isnan(x) && std::isnan(y)) && std::isfinite(allowed)) {
      error = INFINITY;
    }
    if (error <= worst.error) continue;
    worst = {error, {}, x, y};
    at = i;
  }
  if (worst.error == 0) return worst;
  worst.error /= largest;
  for (int axis = 0; axis < a.rank(); ++axis)
    worst.index.push_back(at / a.strides[axis] % a.shape[axis]);
  return worst;
}

double SettledTolerance(const Graph& model, Precision precision) {
  bool reduced = precision != Precision::kFp32, coarse = precision == Precision::kBf16;
  for (const Node& node : model.nodes) {
    reduced |= node.type.dtype == DType::kF16 || (node.has(kMultiplies) && node.get(attr::kTf32));
    coarse |= node.type.dtype == DType::kBF16;
  }
  return coarse ? 8e-2 : reduced ? 1e-2 : 1e-4;  // bf16 has three bits fewer than f16.
}

double Tolerance(const Graph& model, Precision precision) {
  const auto quantises = [](const Node& node) { return node.is(op::kQuantize); };
  return std::max(SettledTolerance(model, precision),
                  std::ranges::any_of(model.nodes, quantises) ? 1e-2 : 0);
}

}  // namespace detfuse
