#include "passes/analysis/rewrite.h"

namespace detfuse {

Node* InsertCopy(Graph& graph, Graph::Position position, Node* value, DType dtype, Layout layout) {
  return &*graph.nodes.insert(
      position, Node{&Op(op::kCopy), {value}, {}, {dtype, value->type.shape, layout}});
}

Status Conversions::Apply(Graph::Position user, Node*& operand, DType dtype, Layout layout) {
  Node*& converted = made_[{operand, dtype, layout}];
  if (converted == nullptr && operand->is(OpKind::kConstant)) {
    // A constant's layout takes effect when it is packed into the plan.
    converted = &*graph_.nodes.insert(user, *operand);
    converted->type = {dtype, operand->type.shape, layout};
    ASSIGN_OR_RETURN(converted->value, Convert(operand->value, dtype));
  } else if (converted == nullptr) {
    converted = InsertCopy(graph_, user, operand, dtype, layout);
  }
  operand = converted;
  return {};
}

}  // namespace detfuse
