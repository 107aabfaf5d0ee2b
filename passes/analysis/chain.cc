#include "passes/analysis/chain.h"

#include "ops/window.h"
#include "passes/analysis/sections.h"

namespace detfuse {

bool CanChain(const Nodes& first, const Nodes& second, const Storage& storage) {
  const GroupParts before(first), after(second);
  const Node& conv = after.lead();
  if (first[0]->group->family != Family::kConvMma || conv.group->family != Family::kConvMma ||
      !conv.is(op::kConv) || !before.branches.empty() || conv.data().group != first[0]->group ||
      conv.data().type.shape != before.lead().type.shape) {
    return false;
  }
  for (const WindowAxis& axis : WindowOf(conv)) {
    if (axis.taps != 1 || axis.stride != 1 || axis.pad != 0 || axis.far_pad != 0) return false;
  }
  Shape written;
  for (const Node* node : first) {
    if (storage.views.contains(node)) written.push_back(storage.views.at(node).base);
  }
  for (const Node* node : second) {
    for (size_t i = node == &conv ? 1 : 0; i < node->operands.size(); ++i) {
      const auto read = storage.views.find(node->operands[i]);
      if (read != storage.views.end() && node->operands[i]->group != conv.group &&
          std::ranges::count(written, read->second.base) > 0) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace detfuse
