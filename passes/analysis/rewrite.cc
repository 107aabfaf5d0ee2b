#include "passes/analysis/rewrite.h"

namespace detfuse {

Status RewriteEach(Graph& graph, const std::function<StatusOr<Node*>(Builder&, Node&)>& rule) {
  NodeMap<Node*> replacements;
  const auto update = [&](Node*& use) {
    if (replacements.contains(use)) use = replacements[use];
  };
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    for (Node*& operand : node->operands) update(operand);
    Builder builder(graph, node);
    builder.set_source(LabelOf(*node));
    ASSIGN_OR_RETURN(Node * replacement, rule(builder, *node));
    if (replacement) replacements[&*node] = replacement;
  }
  for (Output& output : graph.outputs) update(output.value);
  return {};
}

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
