#include "passes/analysis/chain.h"

#include "passes/analysis/sections.h"

namespace detfuse {

Decision CheckChain(std::span<const Nodes> stages, const Storage& storage, const Target& target) {
  Shape written;
  const Stage* before = nullptr;
  for (const Nodes& nodes : stages) {
    const Node& lead = Sections(nodes).lead();
    if (!target.FamilyOf(lead).has(kChains))
      return Decision::No(lead.stage->family, " shares no kernel on ", target.name);
    if (before && lead.data().stage.get() != before)
      return Decision::No(lead, " does not read the stage before it");
    for (const Node* node : nodes) {
      for (Node* const& operand : node->operands) {
        const View* read = storage.ViewOf(operand);
        if (read && &operand != &lead.operands[lead.op->data_operand] &&
            operand->stage != lead.stage && std::ranges::count(written, read->base) > 0)
          return Decision::No(*node, " needs all of ", *operand, " first");
      }
    }
    for (const Node* node : nodes) {
      if (const View* view = storage.ViewOf(node)) written.push_back(view->base);
    }
    before = lead.stage.get();
  }
  return Decision::Yes();
}

}  // namespace detfuse
