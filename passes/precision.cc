#include <ranges>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "ops/ops.h"
#include "passes/copies.h"
#include "passes/family.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

using NodeSet = absl::flat_hash_set<const Node*>;

bool KeepsType(const Node& node) { return node.is(OpKind::kView) && !node.is("concat"); }

// Sums of logits or of coordinates gain little from a narrow operand, and lose much.
bool ToleratesNarrowMap(const Node& anchor) {
  if (anchor.is("reduce"))
    return anchor.type.rank() == 4 && anchor.get<std::string>("mode") != "sum";
  return !anchor.is("softmax");
}

// The maps that anchors read, less those that boxes, offsets or outputs need in full. The steps
// that lead to a map mostly stay in registers, where narrowing would cost range and two conversions
// each.
NodeSet FindNarrowable(const Graph& graph, bool native_edges) {
  NodeSet narrow, outputs, positions;
  for (const Output& output : graph.outputs) {
    (native_edges && output.value->type.rank() == 4 ? narrow : outputs).insert(output.value);
  }
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool is_position = positions.contains(&node);
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      const Node* operand = node.operands[i];
      if (node.is(OpKind::kAnchor)) {
        const int map = i - node.op->data_operand;
        if (map < 0 || map >= CountMaps(node)) {
          positions.insert(operand);
        } else if (ToleratesNarrowMap(node) && !(IsConv(node) && i == 1)) {
          narrow.insert(operand);
        }
      } else if (is_position) {
        positions.insert(operand);
      } else if (KeepsType(node) && outputs.contains(&node)) {
        outputs.insert(operand);
      } else if (node.is(OpKind::kView) && narrow.contains(&node)) {
        narrow.insert(operand);
      }
    }
    if (node.is(OpKind::kInput)) {
      narrow.erase(&node);
      if (native_edges && node.type.rank() == 4) narrow.insert(&node);
    }
    if (is_position || outputs.contains(&node) || node.is(OpKind::kConstant)) narrow.erase(&node);
  }
  return narrow;
}

}  // namespace

Status AssignPrecision(Graph& graph, PassContext& context) {
  const PassOptions& options = context.options;
  const DType working = options.working_type();
  if (working == DType::kF32) {
    for (Node& node : graph.nodes) {
      if (options.precision == Precision::kTf32 && !options.cpu && IsConv(node))
        node.attributes["tf32"] = true;
    }
    return {};
  }

  const NodeSet narrowable = FindNarrowable(graph, options.native_edges);
  Conversions conversions(graph);
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    if (KeepsType(*node)) {
      node->type.dtype = node->operands[0]->type.dtype;
    } else if (narrowable.contains(&*node) && node->type.dtype == DType::kF32) {
      node->type.dtype = working;
    }
    if (!node->is(OpKind::kAnchor)) continue;
    const auto maps = std::span(node->operands).subspan(node->op->data_operand, CountMaps(*node));
    const bool mixed = std::ranges::any_of(
        maps, [&](const Node* map) { return map->type.dtype != maps[0]->type.dtype; });
    // Other anchors would gain less from a narrow map than its conversion costs.
    if (!IsConv(*node) && !mixed && !NeedsChannelVectors(ChooseFamily(*node, context), *node))
      continue;
    for (Node*& operand : maps) {
      if (operand->type.dtype != DType::kF32) continue;
      RETURN_IF_ERROR(conversions.Apply(node, operand, working, Layout::kRowMajor));
    }
  }
  return {};
}

}  // namespace detfuse
