#include "passes/passes.h"

namespace detfuse {

Status WidenRegisters(Graph& graph, PassContext& context) {
  const DType working = context.options.working_type();
  NodeMap<int> uses_outside = graph.CountUses();
  for (const Node& node : graph.nodes) {
    for (const Node* operand : node.operands) uses_outside[operand] -= operand->group == node.group;
  }
  for (Node& node : graph.nodes) {
    if (node.group && node.type.dtype == working && uses_outside[&node] == 0)
      node.type.dtype = DType::kF32;
  }
  return {};
}

}  // namespace detfuse
