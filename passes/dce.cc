#include "passes/passes.h"

namespace detfuse {

Status EliminateDeadCode(Graph& graph, PassContext&) {
  NodeMap<int> uses = graph.CountUses();
  for (auto node = graph.nodes.end(); node != graph.nodes.begin();) {
    --node;
    if (uses[&*node] > 0 || node->is(OpKind::kInput)) continue;
    for (const Node* operand : node->operands) --uses[operand];
    node = graph.nodes.erase(node);
  }
  return {};
}

}  // namespace detfuse
