#include "ops/interpreter.h"
#include "passes/passes.h"

namespace detfuse {

Status FoldConstants(Graph& graph, PassContext& context) {
  constexpr int64_t kAllowedGrowth = 1 << 16;  // A broadcast must not bloat the weights.
  for (Node& node : graph.nodes) {
    if (!IsConstantExpression(node)) continue;
    int64_t growth = Product(node.type.shape).Evaluate({});
    for (const Node* operand : node.operands) growth -= operand->value.size();
    if (growth > (node.is(op::kExpand) ? 0 : kAllowedGrowth)) continue;
    if (!context.MayRewrite("fold-constants", {&node})) continue;
    ASSIGN_OR_RETURN(node.value, EvaluateOn(node, ListOf(node.operands, &Node::value)));
    node.op = &ConstantOp();
    node.operands.clear();
    node.attributes.clear();
  }
  return {};
}

}  // namespace detfuse
