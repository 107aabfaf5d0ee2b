#include <ranges>

#include "absl/container/flat_hash_set.h"
#include "passes/copies.h"
#include "passes/family.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

using NodeSet = absl::flat_hash_set<const Node*>;

// The maps that anchors read, less those that boxes or outputs need in full. The steps that lead to
// a map mostly stay in registers, where narrowing would cost range and two conversions each.
NodeSet FindNarrowable(const Graph& graph, bool native_edges) {
  NodeSet narrow, outputs, boxes;
  for (const Output& output : graph.outputs) {
    (native_edges && output.value->type.rank() == 4 ? narrow : outputs).insert(output.value);
  }
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool feeds_boxes = boxes.contains(&node);
    for (const Node* operand : node.operands) {
      if (node.is(OpKind::kAnchor)) {
        if (operand == &node.data()) narrow.insert(operand);
        if (operand != &node.data() && node.is("roi_align")) boxes.insert(operand);
      } else if (feeds_boxes) {
        boxes.insert(operand);
      } else if (node.is("transpose") && outputs.contains(&node)) {
        outputs.insert(operand);
      } else if (node.is(OpKind::kView) && narrow.contains(&node)) {
        narrow.insert(operand);
      }
    }
    if (node.is(OpKind::kInput)) {
      narrow.erase(&node);
      if (native_edges && node.type.rank() == 4) narrow.insert(&node);
    }
    if (feeds_boxes || outputs.contains(&node) || node.is(OpKind::kConstant)) narrow.erase(&node);
  }
  return narrow;
}

}  // namespace

Status AssignPrecision(Graph& graph, PassContext& context) {
  const PassOptions& options = context.options;
  const DType working = options.working_type();
  if (working == DType::kF32) {
    for (Node& node : graph.nodes) {
      if (options.precision == Precision::kTf32 && node.is("conv")) node.attributes["tf32"] = true;
    }
    return {};
  }

  const NodeSet narrowable = FindNarrowable(graph, options.native_edges);
  Conversions conversions(graph);
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    if (node->is("transpose")) {
      node->type.dtype = node->operands[0]->type.dtype;
    } else if (narrowable.contains(&*node) && node->type.dtype == DType::kF32) {
      node->type.dtype = working;
    }
    if (!node->is(OpKind::kAnchor)) continue;
    // Other anchors would gain less from a narrow map than its conversion costs.
    if (!node->is("conv") && ChooseFamily(*node, options) != Family::kRoiAlign) continue;
    for (size_t i = node->op->data_operand; i < node->operands.size(); ++i) {
      Node*& operand = node->operands[i];
      if (operand->type.dtype != DType::kF32) continue;
      RETURN_IF_ERROR(conversions.Apply(node, operand, working, Layout::kRowMajor));
    }
  }
  return {};
}

}  // namespace detfuse
