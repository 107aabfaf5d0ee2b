#include "tools/debug/work.h"

#include "ops/ops.h"
#include "passes/analysis/schedule.h"

namespace detfuse {
namespace {

double Elements(const Shape& shape, const Bindings& bindings) {
  return Product(shape).Evaluate(bindings);
}

double Flops(const Node& node, const Bindings& bindings) {
  const double results = Elements(node.type.shape, bindings);
  if (node.is(op::kBatchedConv))
    return 2 * results * Elements({node.operands[1]->type.shape[1]}, bindings);
  if (node.has(kConvolves)) {
    const Shape& map = (node.is(op::kConvTranspose) ? node.data() : node).type.shape;
    return 2 * Elements({map[0], map[2], map[3]}, bindings) *
           Elements(node.operands[1]->type.shape, bindings);
  }
  if (node.is(op::kRoiAlign)) {
    const int64_t ratio = node.get(attr::kRatio);
    return results * 8 * (ratio > 0 ? ratio * ratio : 4);  // An adaptive one counts as 2.
  }
  if (node.has(kPools)) return results * Elements(ToShape(node.get(attr::kKernel)), bindings);
  if (node.is(OpKind::kAnchor)) return Elements(node.data().type.shape, bindings);
  return node.is(OpKind::kPointwise) && !node.is(op::kCopy) ? results : 0;
}

}  // namespace

StepWork WorkOf(const Graph& fused, const Step& step, const Bindings& bindings) {
  StepWork work;
  std::set<const Node*> seen;
  const auto move = [&](const Node& value) {
    work.bytes += Elements(value.type.shape, bindings) * SizeOf(value.type.dtype);
  };
  for (const auto& [position, region] : step.computes) {
    const Node& node = *std::next(fused.nodes.begin(), position);
    work.flops += Flops(node, bindings);
    if (node.has(kConvolves) && !IsFloat(node.data().type.dtype))
      work.integer_flops += Flops(node, bindings);
    for (const Node* operand : node.operands) {
      if (!IsLiteral(*operand) && seen.insert(operand).second) move(*operand);
    }
    seen.insert(&node);
    if (region) move(node);
  }
  return work;
}

}  // namespace detfuse
