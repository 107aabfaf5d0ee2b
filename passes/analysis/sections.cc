#include "passes/analysis/sections.h"

#include <algorithm>

#include "passes/analysis/family.h"
#include "passes/analysis/shape_check.h"

namespace detfuse {

GroupParts::GroupParts(const Nodes& nodes) {
  auto next =
      std::ranges::find_if(nodes, [](const Node* node) { return node->is(OpKind::kAnchor); });
  if (next == nodes.end()) next = nodes.begin();
  prologue.assign(nodes.begin(), next);
  for (; next != nodes.end(); ++next) {
    if (!body.empty() && CanStartBranch(**next) && &(*next)->data() == body[0])
      branches.emplace_back();
    (branches.empty() ? body : branches.back()).push_back(*next);
  }
}

bool TakesPrologue(Family family, const Node& anchor) {
  return family == Family::kReduce ||
         (anchor.is(op::kConv) &&
          (IsGemm(family) || family == Family::kConvPacked || family == Family::kConvGeneral));
}

bool CanStartBranch(const Node& node) {
  return node.is(op::kTakeChannels) && node.data().is(op::kConv) &&
         node.data().get(attr::kGroups) == 1 && node.get(attr::kRange)[0] % kMaxLanes == 0;
}

Decision CheckParts(const GroupParts& parts, Family family,
                    const std::function<bool(const Node*)>& is_stored) {
  const Node& lead = parts.lead();
  if (!parts.prologue.empty() &&
      (!TakesPrologue(family, lead) || parts.prologue.back() != &lead.data() ||
       std::ranges::any_of(parts.prologue, is_stored))) {
    return Decision::No(
        "a prologue must compute the map of a plain conv or a reduce, and nothing else");
  }
  if (!parts.branches.empty() && parts.body.size() > 1)
    return Decision::No("a conv with branches has no other epilogue");
  std::vector<const Nodes*> all = {&parts.prologue, &parts.body};
  for (const Nodes& branch : parts.branches) all.push_back(&branch);
  for (const Nodes* part : all) {
    for (const Node* node : *part) {
      const Shape& shape = part->front()->type.shape;
      if (Decision fits = CheckShape(shape, *node); !fits) return fits;
      if (part != &parts.body && node->type.shape != shape)
        return Decision::No(*node, " may broadcast ", Bracketed(shape));
      const bool heads = node == part->front() && part != &parts.prologue;
      for (size_t i = heads ? 1 : 0; i < node->operands.size(); ++i) {
        const Node* operand = node->operands[i];
        if (operand->group == node->group &&
            !(node->is(OpKind::kPointwise) && std::ranges::count(*part, operand) > 0)) {
          return Decision::No(*node, " needs all of ", *operand, " first");
        }
      }
    }
  }
  return Decision::Yes();
}

}  // namespace detfuse
