#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {

Status Decompose(Graph& graph, PassContext&) {
  RETURN_IF_ERROR(RewriteEach(graph, [](Builder& builder, const Node& node) -> StatusOr<Node*> {
    if (!node.op->decompose) return nullptr;
    ASSIGN_OR_RETURN(Node * value, node.op->decompose(builder, node));
    // Steps may broadcast where the op may not. The reshape refuses a call in which they would.
    if (value->type.shape != node.type.shape) {
      ASSIGN_OR_RETURN(value,
                       builder.Add(Op(op::kReshape), {value}, {{attr::kShape, node.type.shape}}));
    }
    value->type.layout = node.type.layout;
    value->name = node.name;
    return value;
  }));
  graph.RemoveDeadNodes();  // No later pass knows those ops.
  return {};
}

}  // namespace detfuse
