#include "api/compare.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "ops/ops.h"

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

double QuantiserStep(const Node& output) {
  double step = 0;
  absl::flat_hash_set<const Node*> seen = {&output};
  for (Nodes pending = {&output}; !pending.empty();) {
    const Node& node = *pending.back();
    pending.pop_back();
    if (node.is("quantize")) step = std::max(step, 1.0);
    if (node.is("dequantize")) {
      const Node* scales = node.operands[1];
      while (scales->is("reshape")) scales = &scales->data();
      if (!scales->is(OpKind::kConstant)) continue;
      for (const float scale : ToVector<float>(scales->value).value_or(Numbers()))
        step = std::max<double>(step, std::abs(scale));
    }
    for (const Node* operand : node.operands) {
      if (node.is(OpKind::kView) && seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return step;
}

double Tolerance(const Graph& model, Precision precision) {
  bool reduced = precision != Precision::kFp32, coarse = precision == Precision::kBf16;
  for (const Node& node : model.nodes) {
    reduced |= node.type.dtype == DType::kF16 || (IsConv(node) && node.get<bool>("tf32"));
    reduced |= node.is("quantize");  // A value near a tie may round either way.
    coarse |= node.type.dtype == DType::kBF16;
  }
  return coarse ? 8e-2 : reduced ? 1e-2 : 1e-4;  // bf16 has three bits fewer than f16.
}

}  // namespace detfuse
