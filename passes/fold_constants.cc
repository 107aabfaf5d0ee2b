#include <algorithm>

#include "ops/interpreter.h"
#include "passes/passes.h"

namespace detfuse {

Status FoldConstants(Graph& graph, PassContext& context) {
  constexpr int64_t kAllowedGrowth = 1 << 16;  // A broadcast must not bloat the weights.
  const auto is_constant = [](const Node* node) { return node->is(OpKind::kConstant); };
  for (Node& node : graph.nodes) {
    if (!node.is(OpKind::kPointwise) && !node.is(OpKind::kView)) continue;
    if (!std::ranges::all_of(node.operands, is_constant)) continue;
    int64_t growth = Product(node.type.shape).Evaluate({});
    for (const Node* operand : node.operands) growth -= operand->value.size();
    if (growth > kAllowedGrowth || !context.MayRewrite()) continue;
    ASSIGN_OR_RETURN(node.value, EvaluateConstant(node));
    node.op = &ConstantOp();
    node.operands.clear();
    node.attributes.clear();
  }
  return {};
}

}  // namespace detfuse
