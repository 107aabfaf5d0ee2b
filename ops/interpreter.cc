#include "ops/interpreter.h"

#include "ir/verifier.h"

namespace detfuse {
namespace {

DType Widened(DType type) { return IsFloat(type) ? DType::kF32 : type; }

StatusOr<Tensor> EvaluateNode(Evaluation& e, const Bindings& bindings) {
  for (Tensor& operand : e.operands) {
    ASSIGN_OR_RETURN(operand, Convert(operand, Widened(operand.dtype)));
  }
  const Type& type = e.node.type;
  ASSIGN_OR_RETURN(e.result, Tensor::Allocate(Widened(type.dtype), Evaluate(type.shape, bindings)));
  if (e.result.size() > 0) e.node.op->evaluate(e);
  return Convert(e.result, type.dtype);
}

}  // namespace

StatusOr<Results> Interpret(const Graph& graph, const std::vector<Tensor>& inputs, int threads) {
  ASSIGN_OR_RETURN(const std::vector<Condition> requirements, Verify(graph));
  ASSIGN_OR_RETURN(const Bindings bindings, BindShapes(graph.InputPorts(), inputs));
  for (const Condition& requirement : requirements) {
    if (!requirement.Holds(bindings)) return Invalid(requirement.Failure(bindings));
  }
  Results results;
  NodeMap<Tensor> values;
  NodeMap<int> uses = graph.CountUses();
  auto next_input = inputs.begin();
  for (const Node& node : graph.nodes) {
    if (node.operands.empty()) {
      values[&node] = node.is(OpKind::kInput) ? *next_input++ : node.value;
      continue;
    }
    Evaluation e{node, {}, {}, threads};
    for (const Node* operand : node.operands) {
      e.operands.push_back(values.at(operand));
      if (--uses[operand] == 0) values.erase(operand);
    }
    ASSIGN_OR_RETURN(values[&node], Annotate(EvaluateNode(e, bindings), ToString(node)));
    results.invalid_boxes += e.invalid_boxes;
  }
  for (const Output& output : graph.outputs) results.outputs.push_back(values.at(output.value));
  return results;
}

StatusOr<Tensor> EvaluateConstant(const Node& node) {
  Evaluation e{node, {}, {}};
  for (const Node* operand : node.operands) e.operands.push_back(operand->value);
  return Annotate(EvaluateNode(e, {}), ToString(node));
}

}  // namespace detfuse
