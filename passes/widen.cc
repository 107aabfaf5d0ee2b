#include "passes/analysis/narrowing.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {
namespace {

// An op that only moves 16-bit elements gains nothing from fp32.
bool MovesNarrowElements(const Node& node) {
  return (node.is(op::kConcat, op::kPad)) && std::ranges::all_of(node.operands, &Node::narrow);
}

}  // namespace

Status Widen(Graph& graph, PassContext& context) {
  if (!graph.excess_precision) return {};
  const bool narrows = context.target.narrows;
  const Narrowing narrowing = narrows ? FindNarrowing(graph, context.choices, false) : Narrowing();
  graph.excess_precision = false;
  NodeMap<DType> stated;
  Conversions conversions(graph);
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    stated[&*node] = node->type.dtype;
    const bool stays = !node->narrow() || narrowing.values.contains(&*node) ||
                       node->is(op::kCast) || (narrows ? node->leaf() : node->is(OpKind::kInput)) ||
                       MovesNarrowElements(*node);
    if (node->keeps_type()) {
      node->type.dtype = node->operands[0]->type.dtype;
    } else if (!stays) {
      node->type.dtype = DType::kF32;
    }
    if (node->is(OpKind::kConstant) && !stays) {
      ASSIGN_OR_RETURN(node->value, Convert(node->value, DType::kF32));
    }
    // A kernel that narrows takes its maps and filter in one type.
    const std::span<Node*> maps = node->maps();
    if (!narrows || maps.size() < 2) continue;
    const bool wide = narrowing.wide_anchors.contains(&*node);
    if (wide && node->has(kMultiplies) && stated.at(maps[0]) != DType::kF32)
      node->attributes.Set(attr::kTf32, true);
    for (Node*& map : maps) {
      const DType wanted = wide ? DType::kF32 : stated.at(map);
      if (map->type.dtype == wanted) continue;
      RETURN_IF_ERROR(conversions.Apply(node, map, wanted, Layout::kRowMajor));
    }
  }

  const NodeMap<int> uses = graph.CountUses();
  for (auto& [name, value] : graph.outputs) {
    const DType wanted = stated.at(value);
    if (value->type.dtype == wanted) continue;
    if (uses.at(value) == 1 && !value->leaf() && !value->keeps_type()) {
      value->type.dtype = wanted;
    } else {
      value = InsertCopy(graph, graph.nodes.end(), value, wanted, value->type.layout);
    }
  }
  return {};
}

}  // namespace detfuse
