#include "ops/interpreter.h"

#include <algorithm>

#include "ir/verifier.h"
#include "ops/roi_align.h"

namespace detfuse {
namespace {

StatusOr<Tensor> EvaluateNode(Evaluation& e, bool excess_precision = false) {
  // A pointwise op has one type for its operands and its result.
  const auto held_as = [&](DType type) {
    const bool floats = e.node.is(OpKind::kPointwise) ? ComputesInFloat(e.node) : IsFloat(type);
    return floats ? DType::kF32 : DType::kI64;
  };
  for (Tensor& operand : e.operands) {
    ASSIGN_OR_RETURN(operand, Convert(operand, held_as(operand.dtype)));
  }
  const Type& type = e.node.type;
  Shape room = type.shape;
  if (e.node.counts()) room[0] = Max(CountOf(e.node).bound, 0);
  ASSIGN_OR_RETURN(e.result, Tensor::Allocate(held_as(type.dtype), Evaluate(room, e.bindings)));
  if (e.result.size() > 0) e.node.op->evaluate(e);
  if (e.node.counts()) e.result.shape[0] = e.count;
  if (e.bad_indices > 0) return InvalidArgumentError("an index is out of range");
  const bool stays_wide = excess_precision && e.node.narrow() && !e.node.is(op::kCast);
  return Convert(e.result, stays_wide ? DType::kF32 : type.dtype);
}

// A pooler that is written as a chain of `where` shows every box to each level, so it counts only
// the invalid boxes of the level that has most.
int64_t CountInvalidBoxes(const Graph& graph, NodeMap<int64_t> counts) {
  for (const Node& node : graph.nodes) {
    if (!AssignsPooled(node) || !AssignsPooled(*node.operands[2])) continue;
    const int64_t earlier = std::exchange(counts.at(node.operands[2]->operands[1]), 0);
    counts.at(node.operands[1]) = std::max(counts.at(node.operands[1]), earlier);
  }
  int64_t total = 0;
  for (const auto& [roi, count] : counts) total += count;
  return total;
}

}  // namespace

StatusOr<Results> Interpret(const Graph& graph, const std::vector<Tensor>& inputs, int threads,
                            const Watcher& watcher) {
  RETURN_IF_ERROR(CheckNoOpaque(graph));
  ASSIGN_OR_RETURN(std::vector<Condition> requirements, Verify(graph));
  const std::vector<Count> counts = TakeCounts(graph, requirements);
  auto next_count = counts.begin();
  ASSIGN_OR_RETURN(Bindings bindings, BindShapes(graph.InputPorts(), inputs, requirements));
  Results results;
  NodeMap<Tensor> values;
  NodeMap<int> uses = graph.CountUses();
  NodeMap<int64_t> invalid_boxes;
  auto next_input = inputs.begin();
  for (const Node& node : graph.nodes) {
    if (node.leaf()) {
      values[&node] = node.is(OpKind::kInput) ? *next_input++ : node.value;
      continue;
    }
    Evaluation e{node, bindings, {}, {}, threads};
    for (const Node* operand : node.operands) {
      e.operands.push_back(values.at(operand));
      if (--uses[operand] == 0) values.erase(operand);
    }
    if (watcher.before) watcher.before(node, e.operands);
    ASSIGN_OR_RETURN(values[&node],
                     Annotate(EvaluateNode(e, graph.excess_precision), ToString(node)));
    if (node.counts()) RETURN_IF_ERROR(next_count++->Learn(e.count, bindings));
    if (watcher.after) watcher.after(node, values[&node]);
    invalid_boxes[&node] = e.invalid_boxes;
  }
  results.invalid_boxes = CountInvalidBoxes(graph, std::move(invalid_boxes));
  for (const Output& output : graph.outputs) {
    Tensor& value = results.outputs.emplace_back(values.at(output.value));
    if (output.value->leaf()) continue;
    ASSIGN_OR_RETURN(value, Convert(value, output.value->type.dtype));
  }
  return results;
}

StatusOr<Tensor> EvaluateOn(const Node& node, std::vector<Tensor> operands,
                            const Bindings& bindings) {
  Evaluation e{node, bindings, std::move(operands), {}};
  return Annotate(EvaluateNode(e), ToString(node));
}

bool IsConstantExpression(const Node& node) {
  const auto is_constant = [](const Node* operand) { return operand->is(OpKind::kConstant); };
  return (node.elementwise() || node.is(OpKind::kView)) &&
         std::ranges::all_of(node.operands, is_constant) && AttributeSymbols(node).empty();
}

}  // namespace detfuse
