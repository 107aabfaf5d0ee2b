#include "api/compare.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "ops/ops.h"

namespace detfuse {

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
