#include "passes/analysis/family.h"
#include "passes/analysis/narrowing.h"
#include "passes/analysis/rewrite.h"
#include "passes/passes.h"

namespace detfuse {

Status AssignPrecision(Graph& graph, PassContext& context) {
  const DType working = context.working_type();
  const Narrowing narrowing =
      working == DType::kF32 ? Narrowing()
                             : FindNarrowing(graph, context.choices, context.options.native_edges);
  const bool tf32 = context.precision() == Precision::kTf32;
  Conversions conversions(graph);
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    if (node->is(op::kIntegerConv)) continue;
    const bool wide = narrowing.wide_anchors.contains(&*node);
    // tf32 has the digits of fp16, and the range of fp32.
    if (node->has(kConvolves) && (tf32 || wide)) node->attributes.Set(attr::kTf32, true);
    if (node->has(kConvolves) && context.choices.KeepsFp32(*node))
      node->attributes.Set(attr::kTf32, false);
    if (working == DType::kF32) continue;
    if (node->keeps_type()) {
      node->type.dtype = node->operands[0]->type.dtype;
    } else if (narrowing.values.contains(&*node) && node->type.dtype == DType::kF32) {
      node->type.dtype = working;
    }
    if (!node->is(OpKind::kAnchor)) continue;
    const std::span<Node*> maps = node->maps();
    const bool mixed = std::ranges::any_of(
        maps, [&](const Node* map) { return map->type.dtype != maps[0]->type.dtype; });
    const auto needs_vectors = [&](const Family& family) { return family.needs_vectors(*node, 0); };
    // Other anchors would gain less from a narrow map than its conversion costs.
    if (!node->has(kConvolves) && !mixed && !CouldChoose(context, *node, needs_vectors)) continue;
    for (Node*& operand : maps) {
      if (operand->narrow() != wide) continue;
      RETURN_IF_ERROR(
          conversions.Apply(node, operand, wide ? DType::kF32 : working, Layout::kRowMajor));
    }
  }
  return {};
}

}  // namespace detfuse
